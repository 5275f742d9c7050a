# Each target sets up what it needs, in a virtual environment with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Two test processes, which take whole files in the order that tests/conftest.py gives.
PARALLEL := -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-services test-vendor test-simulator test-engine test-npu lint reference

run: $(VENV)/.runtime
	$(BIN)/opledger run $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) -m "not services and not vendor and not simulator and not engine and not npu" $(ARGS)

# docs/development.md says what these five need.
test-services: $(VENV)/.dev
	$(BIN)/pytest -m services $(ARGS)

test-vendor: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) -m vendor $(ARGS)

test-simulator: $(VENV)/.dev
	$(BIN)/pytest -m simulator $(ARGS)

test-engine: $(VENV)/.dev
	$(BIN)/pytest -m engine $(ARGS)

test-npu: $(VENV)/.dev
	$(BIN)/pytest -m npu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports

reference: $(VENV)/.runtime
	$(BIN)/python docs/generate_reference.py

$(VENV)/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
