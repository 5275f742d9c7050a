"""`--stack` takes any part of a name that only one known stack has."""

from dataclasses import replace

import pytest
import yaml
from made_up import A3, A3_CALIBRATED, CPU, case, record, timed
from their_database import product, write_database

from opledger.core.errors import InputError
from opledger.core.stack import pick_stack
from opledger.storage import ledger
from opledger.storage.location import store_at
from opledger.tasks.config import Configuration
from opledger.tasks.publishing.publish import publish
from opledger.tasks.running.request import Request

INPUTS = "bf16[2,64]; bf16[2,64]"
OLDER = replace(CPU, version="torch2.1")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = store_at(tmp_path_factory.mktemp("store"))
    for stack in (CPU, A3, A3_CALIBRATED):
        record(
            store,
            stack,
            timed(case("Add", INPUTS), 5.0),
            timed(case("Mul", INPUTS), 5.0, status="suspect", reason="slower"),
        )
    publish(store)
    return store


def configuration(directory, **clusters):
    (directory / "config.yaml").write_text(yaml.safe_dump({"clusters": clusters}))
    return Configuration.load(directory / "config.yaml")


def test_an_exact_name_wins_over_those_that_contain_it_or_differ_in_case():
    lower = str(OLDER).lower()
    assert pick_stack(f"{OLDER}/", [CPU, lower, OLDER], "here") == str(OLDER)
    assert pick_stack(lower.upper(), [CPU, OLDER], "here") == str(OLDER)


def test_a_whole_name_that_may_be_new_is_not_taken_for_a_part_of_another():
    assert pick_stack(str(OLDER), [CPU], "here", or_new=True) == str(OLDER)
    assert pick_stack(str(CPU).lower(), [CPU], "here", or_new=True) == str(CPU)


@pytest.mark.parametrize(
    "command",
    [
        ("runs",),
        ("accept",),
        ("mapping",),
        ("export", "exported"),
        ("pull", "pulled"),
        ("query", "Add", INPUTS),
        ("diff", "current", "current"),
        ("plan", "--operator", "Add"),
    ],
    ids=lambda command: command[0],
)
def test_a_command_picks_a_stores_stack_by_a_part_and_lists_the_candidates_of_an_ambiguous_one(
    opledger, store, command
):
    picked, ambiguous, unknown = (
        opledger(*command, "--store", store.root, "--stack", part, "--json") for part in ("cpu_TEST", "a3", "h100")
    )

    assert (picked.status, str(CPU) in picked.out, A3.device in picked.out) == (0, True, False)
    assert (ambiguous.status, ambiguous.json["error"].partition("choose from ")[2]) == (2, f"{A3}, {A3_CALIBRATED}")
    assert (unknown.status, "has no stack like 'h100'" in unknown.err) == (2, True)


def test_a_part_picks_among_a_configurations_stacks(tmp_path):
    loaded = configuration(tmp_path, a3={"stacks": [{"stack": str(A3)}, {"stack": str(A3_CALIBRATED)}]}, any={})

    assert loaded.select_one(None, "VLLM0.18").cluster.stack == str(A3_CALIBRATED)
    assert [(each.name, each.cluster.stack) for each in loaded.select(None, str(CPU))] == [("any", str(CPU))]
    with pytest.raises(InputError, match=f"choose from {A3}, {A3_CALIBRATED}"):
        loaded.select(None, "atlas")


def test_a_run_takes_no_name_from_the_store_for_a_machine_that_may_be_another(store):
    with pytest.raises(InputError, match="name a new one in full"):
        Request(str(store.root), stack="cpu")


def test_an_import_files_nothing_under_a_name_that_was_not_given_in_full(opledger, tmp_path):
    record(store := store_at(tmp_path / "opledger-store"), CPU, timed(case("Add", INPUTS), 5.0))
    theirs = write_database(tmp_path / "theirs", OLDER, MatMulV2=[product(8, 20)])

    refused = opledger("import", theirs, "--stack", "cpu")
    assert (refused.status, f"did you mean {CPU}?" in refused.err, len(ledger.parts(store, CPU))) == (2, True, 1)

    configuration(tmp_path, newer={"stack": str(CPU), "peak": {"tera_ops": 1, "memory_gb_s": 1}})
    assert opledger("import", theirs, "--stack", OLDER, "--config", "config.yaml").status == 2

    assert f"is a new stack; if you meant {CPU}" in opledger("import", theirs, "--stack", OLDER).out
    assert ledger.stacks(store) == [OLDER, CPU]
