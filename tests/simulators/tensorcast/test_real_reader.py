"""Published databases, read by TensorCast itself. docs/development.md says how to provide it."""

import csv
import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from made_up import CPU, case
from newer_database import V23, write_newer
from runs import COMMAND, PATIENT

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.errors import InvalidCase
from opledger.simulators.tensorcast.database.verify import verify
from opledger.simulators.tensorcast.lookup.tables import stack_directories
from opledger.storage.location import store_at
from opledger.tasks.importing.database import import_database
from opledger.tasks.publishing.publish import publish

pytestmark = pytest.mark.simulator

AVERAGE = "Average Duration(us)"
QUICK_TABLES = {
    "Add", "AddRmsNormBias", "BatchMatMulV2", "FusedInferAttentionScore", "GatherV2", "Index", "MatMulV2", "Mul",
    "QuantBatchMatmulV3", "ReshapeAndCacheNdKernel", "RmsNorm", "SwiGlu", "_triton_rope",
    "hcom_allGather_", "hcom_allReduce_", "hcom_alltoallv_", "hcom_reduceScatter_",
}  # fmt: skip


@pytest.fixture(scope="session")
def real_reader(in_simulator):
    """A function that runs real_reader.py on a stack's directory, and returns its queries."""

    def read(directory):
        ended = in_simulator(directory, Path(__file__).with_name("real_reader.py"), ".")
        queries = [json.loads(line) for line in ended.stdout.splitlines()]
        assert queries, ended.stderr
        assert ended.returncode == bool(faults(queries)), ended.stderr
        return queries

    return read


@pytest.fixture(scope="module")
def unary_kernels():
    """Every mapped kernel of the catalogue that turns one tensor into another like it, as an activation does."""
    mapping = yaml.safe_load(subprocess.check_output([*COMMAND, "mapping", "--stack", str(CPU)]))
    mapped, kernels = {entry.get("kernel_type") for entry in mapping["operator_mappings"].values()}, set()
    for kernel in mapped.intersection(load_catalogue()):
        with suppress(InvalidCase):
            completed = case(kernel, "bf16[16,256]")
            if completed.outputs == completed.inputs:
                kernels.add(kernel)
    return kernels


@pytest.fixture(scope="module")
def measured(real_reader, prefect, unary_kernels, tmp_path_factory):
    """The stack's directory after a real run of the quick suite and of the unary kernels."""
    directory = tmp_path_factory.mktemp("measured")
    sweeps = [{"kernel": name, "inputs": "bf16[T,256]", "sweep": {"T": [1, 16]}} for name in sorted(unary_kernels)]
    config = {"clusters": {"test": {"device": "cpu"}}, "measure": PATIENT, "history": {"check": False}}
    (directory / "unary.yaml").write_text(yaml.safe_dump({"operators": sweeps}))
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    command = [*COMMAND, "run", "--config", "config.yaml", "--suite", "quick", "--suite", "unary.yaml", "--json"]
    ended = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return directory / json.loads(ended.stdout)["database"]


@pytest.fixture
def copy(measured, tmp_path):
    """A copy of the measured stack's directory, to be damaged. The collectives stay beside it."""
    shutil.copytree(measured.parents[1], tmp_path / "device")
    return tmp_path / "device" / measured.relative_to(measured.parents[1])


def faults(queries):
    return {query["place"]: query for query in queries if "fault" in query}


def places_in(tables):
    return {f"{path.name}:{line + 2}" for path in tables for line in range(len(path.read_text().splitlines()) - 1)}


def errors_of_verify(directory):
    return {Path(finding.place).name: finding for finding in verify(directory) if finding.severity == "error"}


def rewrite(table, change):
    """Replaces a table's rows with `change(rows)`. Each row's time becomes its line number, so no two are alike."""
    rows = change(list(csv.DictReader(table.read_text().splitlines())))
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {AVERAGE: line} for line, row in enumerate(rows, start=2))


def test_every_measured_row_comes_back_with_its_own_time(real_reader, measured, unary_kernels):
    tables = [path for path in measured.parents[1].rglob("*.csv") if not path.stem.startswith("respelled_")]
    queries = real_reader(measured)
    assert {"Neg", "Tanh"} <= unary_kernels
    assert {table.stem for table in tables} == QUICK_TABLES | unary_kernels
    assert {query["place"] for query in queries} == places_in(tables)
    assert faults(queries) == {}
    assert errors_of_verify(measured) == {}


def test_verify_names_the_rows_that_the_reader_gets_wrong_in_ascending_order(real_reader, copy):
    for table in copy.glob("*.csv"):
        rewrite(table, lambda rows: rows[::-1])
    wrong = faults(real_reader(copy))
    errors = {place: each for place, each in errors_of_verify(copy).items() if each.check != "stale-copies"}
    # One token pads to 16, and for these two kernels the reader takes a padded row even when an exact one follows.
    assert {"Add.csv", "MatMulV2.csv"} <= {place.partition(":")[0] for place in wrong}
    assert {place: finding.check for place, finding in errors.items()} == dict.fromkeys(wrong, "row-order")
    for place, query in wrong.items():
        assert f"({query['answer_us']:g} us, against {query['own_us']:g} here)" in errors[place].message


def test_a_row_that_is_never_matched_or_never_asked_for_is_a_fault(real_reader, copy):
    shutil.copy(copy / "Index.csv", copy / "Unmapped.csv")
    rewrite(copy / "RmsNorm.csv", lambda rows: [rows[0] | {"Input Data Types": "FLOAT16;FLOAT16"}])
    wrong = faults(real_reader(copy))
    assert set(wrong) == {"RmsNorm.csv:2", "Unmapped.csv:2"}
    assert "the reader has no answer" in wrong["RmsNorm.csv:2"]["fault"]
    assert errors_of_verify(copy)["RmsNorm.csv:2"].check == "dtype-spelling"


def test_every_row_of_a_given_database_comes_back_with_its_own_time(real_reader):
    if not os.environ.get("OPLEDGER_TEST_DATABASE"):
        pytest.skip("OPLEDGER_TEST_DATABASE does not name a store or a stack's directory to read as well")
    for directory in stack_directories(Path(os.environ["OPLEDGER_TEST_DATABASE"])).values():
        assert faults(real_reader(directory)) == {}


def test_a_database_for_the_newer_reader_answers_the_older_one_as_it_did_before_it_was_adopted(real_reader, tmp_path):
    theirs, store = write_newer(tmp_path / "theirs", V23), store_at(tmp_path / "store")
    import_database(store, V23, theirs)
    publish(store)
    before, after = (
        {(query["place"], query["op"]): query["answer_us"] for query in real_reader(directory) if "answer_us" in query}
        for directory in (theirs, store.database / str(V23))
    )
    assert {place.partition(".")[0] for place, _ in before} >= {"MatMulV2", "hcom_allReduce_", "hcom_alltoallv_"}
    assert before.items() <= after.items()
