"""Users' plugins, in an interpreter that has neither pyasc nor PyPTO."""

import importlib.util
import re
from pathlib import Path

import pytest
import yaml
from ascend_host import ascend_cluster
from kernel_runs import EXAMPLE, PYASC, PYPTO, entry, run

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.case import Case
from opledger.core.errors import InputError
from opledger.core.tensors import parse_specs

BASE = """\
from opledger.collectors.operators import Operator, exact

class Base(Operator):
    def outputs(self, case): return case.inputs
    def portable(self, case, tensors): return lambda: -tensors[0]
    def reference(self, case, tensors, pick): return 0 - exact(tensors[0])
"""
SLIPS = {
    "Fine": "pass",
    "InInputs": "def inputs(self, case, make): return {}['x']",
    "InCall": "def portable(self, case, tensors): return lambda: 1 / 0",
    "InReference": "def reference(self, case, tensors, pick): assert False",
    "CallsAtOnce": "def portable(self, case, tensors): return -tensors[0]",
    "ReturnsNothing": "def portable(self, case, tensors): return lambda: None",
    "Unchecked": "reference = Operator.reference",
    "NeedsAPackage": "def inputs(self, case, make): import absent_package",
}


def declaration(kernel, body="pass"):
    return f"class {kernel}(Base):\n    kernel_type = '{kernel}'\n    {body}\n"


@pytest.fixture(scope="module")
def outcome(prefect, tmp_path_factory):
    directory = tmp_path_factory.mktemp("own")
    (directory / "my slips.py").write_text(BASE + "".join(declaration(*slip) for slip in SLIPS.items()))
    (directory / "shadow.py").write_text(f"import os\nassert 'ON_HOST' not in os.environ\n{BASE}{declaration('Add')}")
    (directory / "team/parts").mkdir(parents=True)
    (directory / "team/parts/base.py").write_text(BASE)
    (directory / "team/kernels.py").write_text(f"from team.parts.base import Base\n{declaration('InPackage')}")
    (directory / "team/__init__.py").write_text("from .kernels import InPackage\n")
    operators = [entry(kernel, "fp32[8]") for kernel in (*SLIPS, "Add", "InPackage")]
    suite = {"plugins": ["my slips.py", "shadow.py", "team"], "operators": operators}
    return run(directory, suite, EXAMPLE, cluster={"env": {"ON_HOST": "1"}})


@pytest.mark.parametrize(
    ("kernel", "status", "reason"),
    [
        ("InInputs", "error", "KeyError: 'x' (my slips.py, line 12)"),
        ("InCall", "error", "ZeroDivisionError: division by zero (my slips.py, line 15)"),
        ("InReference", "error", "AssertionError (my slips.py, line 18)"),
        ("CallsAtOnce", "error", "its call is a Tensor; return a function"),
        ("ReturnsNothing", "wrong", "the call must return its outputs"),
        ("Unchecked", "error", "Unchecked declares no `reference`"),
        ("NeedsAPackage", "skipped", "No module named 'absent_package' in "),
        ("Add", "error", "its plugin does not load on the host: AssertionError (shadow.py, line 2)"),
    ],
)
def test_a_slip_in_a_users_code_costs_its_case_and_names_its_line(outcome, kernel, status, reason):
    assert outcome.row(kernel).status == status
    assert reason in outcome.row(kernel).reason


def test_files_and_packages_travel_to_the_worker_and_are_published(outcome):
    assert outcome.published() == {"Fine", "InPackage", "MySoftplus"}


def test_the_example_serves_its_simulator_operator(outcome):
    mapping = yaml.safe_load(Path(outcome.summary["database"], "op_mapping.yaml").read_text())
    assert mapping["operator_mappings"]["aten.softplus.default"]["kernel_type"] == "MySoftplus"


@pytest.mark.parametrize(("kernel", "module", "package"), [("Pyasc", "asc", "pyasc"), ("Pypto", "pypto", "pypto")])
def test_a_missing_package_skips_its_cases_and_says_what_to_install(outcome, kernel, module, package):
    if importlib.util.find_spec(module):
        pytest.skip(f"{package} is installed in this interpreter")
    row = outcome.row(f"MySoftplus{kernel}")
    assert row.status == "skipped"
    assert re.match(rf"{package} is not installed in \S+python\S*; `pip install {package}==[\d.]+` there", row.reason)


def test_events_never_time_a_kernel_that_leaves_torchs_stream(prefect, tmp_path):
    operators = [entry("PyascAbs", "fp16[2048]"), entry("PyptoAllHazards", "fp32[5,8]")]
    cluster = ascend_cluster(tmp_path) | {"device": "npu"}
    ledger = run(tmp_path, {"plugins": [PYASC, PYPTO], "operators": operators}, cluster=cluster, mode="event").ledger
    assert list(ledger.status) == ["skipped"] * 2 and ledger.reason.str.contains("use `mode: kernel`").all()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("mine.py", "x = (", "SyntaxError: '(' was never closed"),
        ("mine.py", "\nimport absent_package", "(mine.py, line 2); planning loads it too"),
        ("mine.py", "raise SystemExit(3)", "SystemExit: 3 (mine.py, line 1)"),
        ("mine.py", BASE, "declares nothing"),
        ("mine.py", BASE + declaration("A", "kernel_type = '../A'"), "cannot name a table"),
        ("mine.py", BASE + declaration("A", "serves = 'aten.neg.default'"), "A.serves must be a tuple"),
        ("mine.py", BASE + declaration("A", "serves = ['op']") + declaration("B", "serves = ['op']"), "both serve op"),
        ("json/__init__.py", BASE + declaration("A"), "would hide the installed module json"),
        ("my-kernels/__init__.py", BASE + declaration("A"), "cannot name a Python package"),
    ],
)
def test_a_plugin_that_cannot_be_used_is_refused_with_the_cause(tmp_path, name, text, words):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=re.escape(words)):
        load_catalogue([str(tmp_path / name)])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("def outputs(self, case): return [case.inputs[1]]", "IndexError: tuple index out of range (mine.py, line 9)"),
        ("def flops(self, case): return case.attrs['n']", "KeyError: 'n' (mine.py, line 9)"),
        ("def flops(self, case): pass", "`flops` must return a whole number"),
        ("outputs = Operator.outputs", "declares no `outputs`"),
    ],
)
def test_a_slip_that_planning_meets_makes_that_case_invalid(tmp_path, body, words):
    (tmp_path / "mine.py").write_text(BASE + declaration("A", body))
    with pytest.raises(InputError, match=re.escape(f"A fp32[8]: {words}")):
        load_catalogue([str(tmp_path / "mine.py")])["A"].complete(Case.of("A", parse_specs("fp32[8]")))
