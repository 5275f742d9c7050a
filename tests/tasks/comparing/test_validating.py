import json
from dataclasses import replace
from pathlib import Path

import pytest
from made_up import case, record, timed

from opledger.collectors.operators import Operator
from opledger.core.collective import Collective
from opledger.core.errors import InputError, OpledgerError
from opledger.simulators.tensorcast.lookup.search import find_rows
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.storage.location import store_at
from opledger.tasks.cluster.survey import survey
from opledger.tasks.comparing import validate as validating
from opledger.tasks.comparing.validate import Validation, validate
from opledger.tasks.config import Configuration
from opledger.tasks.planning.plan import Workload
from opledger.tasks.publishing.publish import publish

X, WEIGHT = (f"tensor(..., device='meta', size=({size}), dtype=torch.bfloat16)" for size in ("4, 64", "64, 64"))
CALLS = {
    "mm": ("aten.mm.default", f"({X}, {WEIGHT})"),
    "add": ("aten.add.Tensor", f"({X}, {X})"),
    "view": ("aten.view.default", f"({X}, [4, 64])"),
    "mul": ("aten.mul.Tensor", f"({X}, {X})"),
    "odd": ("mine.odd.default", f"({X},)"),
    "reduce": ("tensor_cast.all_reduce.default", f"({X}, 0, [0, 1])"),
}
PRODUCT, SUM = case("MatMulV2", "bf16[4,64]; bf16[64,64]"), case("Add", "bf16[4,64]; bf16[4,64]")
# Far beyond any real time, so that the ratio is out of range on every machine.
HOUR_US = 3.6e9


@pytest.fixture(scope="module")
def site():
    return survey(Configuration.load(None).targets[0])


@pytest.fixture
def database(site, tmp_path):
    store = store_at(tmp_path / "opledger-store")
    reduction = Collective("all_reduce", "bf16", 512, 2, 0).case
    record(store, site.shape.stack, timed(PRODUCT, HOUR_US), timed(SUM, 2), timed(reduction, 300))
    publish(store)
    return store.database / str(site.shape.stack)


def write_trace(directory, *names):
    events = [
        {"ph": "X", "name": op, "dur": 1, "args": {"Inputs": f"{inputs} kwargs: {{}}", "Output": X}}
        for op, inputs in map(CALLS.get, names)
    ]
    (directory / "trace.json").write_text(json.dumps({"traceEvents": events}))
    return str(directory / "trace.json")


def replay(site, database, directory, *names):
    plugin = Path(__file__).with_name("recording_operators.py")
    (directory / "suite.yaml").write_text(f"plugins: {plugin}\ntraces: [{{trace: {write_trace(directory, *names)}}}]")
    return validate(site, Workload(site.target, [str(directory / "suite.yaml")], [], []), database, 0.01)[0][0]


def test_the_command_compares_the_rows_with_a_replay_on_two_ranks(opledger, site, database, tmp_path):
    if len(site.slots) < 2:
        pytest.skip("needs two devices")
    trace = write_trace(tmp_path, *["mm", "view", "reduce", "add"] * 3)
    result = opledger("validate", "--trace", trace, "--duration", "0.01s", "--json")
    (report,) = result.json["traces"]
    assert (report["ranks"], report["database_us"], report["left_out"]) == (2, 3 * (HOUR_US + 300 + 2), [])
    assert result.json["ratio"] == report["database_us"] / report["replay_us"]
    assert report["kernels"][0]["kernel_type"] == "MatMulV2"
    assert {(part["kernel_type"], part["launches"], part["replay_us"] > 0) for part in report["kernels"]} == {
        (kernel, 3, True) for kernel in ("MatMulV2", "Add", "hcom_allReduce_")
    }
    assert (result.status, result.json["findings"][0]["check"]) == (1, "ratio")
    assert len(list((tmp_path / "opledger-store/measurements").rglob("*.parquet"))) == 1


def test_kernels_run_in_the_traces_order_with_each_layers_own_weights(site, database, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    one_core = replace(site, shape=replace(site.shape, ranks=frozenset([0])))
    report = replay(one_core, database, tmp_path, "mm", "add", "mm", "reduce", "mul", "odd", "mm", "view")
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert [kernel for kernel, _, _ in calls[:4]] == ["MatMulV2", "Add", "MatMulV2", "MatMulV2"]
    assert calls == calls[:4] * (len(calls) // 4)
    _, activations, weights = zip(*(call for call in calls if call[0] == "MatMulV2"), strict=True)
    assert (len(set(activations)), len(set(weights))) == (1, 3)

    assert (report.ranks, report.database_us) == (1, 3 * HOUR_US + 2)
    reasons = {each.op.split(".")[1]: each.reason for each in report.left_out}
    assert "too few devices" in reasons["all_reduce"]
    assert "lacks an exact Mul row" in reasons["mul"]
    assert "no entry" in reasons["odd"]
    assert [each.share for each in report.left_out] == [1 / 8] * 3


def test_a_kernel_that_fails_ends_in_a_message(site, database, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(OpledgerError, match=r"could not be replayed: .*this kernel is broken"):
        replay(site, database, tmp_path, "mm")


def test_what_cannot_be_compared_is_refused_before_any_worker_starts(site, database, tmp_path, monkeypatch):
    monkeypatch.setattr(validating, "HostConnections", None)
    monkeypatch.setattr(validating, "MAX_LAUNCHES", 2)
    with pytest.raises(InputError, match="there is no database"):
        replay(site, tmp_path, tmp_path, "mm")
    with pytest.raises(InputError, match="nothing to compare: the database lacks an exact Mul row"):
        replay(site, database, tmp_path, "mul")
    with pytest.raises(InputError, match="launches 3 kernels"):
        replay(site, database, tmp_path, "mm", "mm", "mm")
    with pytest.raises(OpledgerError, match="simulate fewer layers"):
        replay(replace(site, shape=replace(site.shape, memory_bytes=1000)), database, tmp_path, "mm")
    elsewhere = replace(site.shape, stack=replace(site.shape.stack, device="CPU_other"))
    with pytest.raises(InputError, match="this is CPU_other"):
        replay(replace(site, shape=elsewhere), database, tmp_path, "mm")


def test_a_kernel_outside_torchs_stream_is_not_replayed(site, database, tmp_path, monkeypatch):
    monkeypatch.setattr(Operator, "needs_profiler", True)
    with pytest.raises(InputError, match="outside torch's stream"):
        replay(site, database, tmp_path, "mm")


@pytest.mark.parametrize(("arguments", "cause"), [([], "--trace"), (["--duration", "soon"], "length of time")])
def test_wrong_usage_is_refused(opledger, arguments, cause):
    result = opledger("validate", *arguments)
    assert (result.status, cause in result.err) == (2, True)


def test_only_a_cases_own_row_counts(database):
    padded = case("MatMulV2", "bf16[16,64]; bf16[64,64]")
    between = Collective("all_reduce", "bf16", 256, 2, 0).case
    matches = find_rows(Tables(database), [PRODUCT, padded, between])
    assert {case: match.latency_us for case, match in matches.items()} == {PRODUCT: HOUR_US}


@pytest.mark.parametrize(
    ("database_us", "spread", "checks"), [(86, 0, []), (114, 0.3, ["noise"]), (84, 0, ["ratio"]), (116, 0, ["ratio"])]
)
def test_a_ratio_outside_the_tolerance_fails(database_us, spread, checks):
    validation = Validation("trace", 1, database_us, 100, 5, spread, [], [])
    assert [finding.check for finding in validation.findings(0.15)] == checks
