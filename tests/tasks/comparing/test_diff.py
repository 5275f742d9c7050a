import json
import re
from dataclasses import replace

import pytest
from made_up import A3, CPU, case, timed
from published import HEADER, all_reduce, foreign, foreign_product, inputs, night, product

from opledger.storage import snapshots
from opledger.storage.location import store_at

NEWER = replace(A3, version="vllm0.15.0_torch2.9.0_cann9.0")


def norm(microseconds):
    return timed(case("RmsNorm", "bf16[64,1024]; bf16[1024]"), microseconds)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Between the two snapshots: M=64 is 20% slower, 128 is 3% slower, 192 is lost in noise, and the norm doubles."""
    root = tmp_path_factory.mktemp("diff")
    night(
        root, product(64, 100.0), product(128, 200.0), product(192, 300.0, spread=0.3), norm(5.0), all_reduce(1024, 20)
    )
    night(
        root,
        product(64, 120.0),
        product(128, 206.0),
        product(192, 360.0),
        norm(10.0),
        all_reduce(1024, 15),
        product(256, 1),
    )
    return root


def trace(path, *calls):
    """Each call is the M of a product, and how often it is made."""

    def tensor(*shape):
        return f"tensor(..., device='meta', size={shape}, dtype=torch.float16)"

    events = [
        {
            **{"name": "aten.mm.default", "ph": "X", "ts": 0, "dur": 1, "pid": 0, "tid": 0},
            "args": {"Inputs": f"({tensor(m, 1024)}, {tensor(1024, 512)}) kwargs: {{}}", "Output": tensor(m, 512)},
        }
        for m, count in calls
        for _ in range(count)
    ]
    path.write_text(json.dumps({"traceEvents": events}))
    return path


def test_changes_beyond_the_noise_are_listed_by_kernel_the_largest_first(store, opledger):
    result = opledger("diff", "--store", store, "--json")
    [diff] = result.json["diffs"]
    assert result.status == 0
    assert [diff[name] for name in ("compared", "slower", "faster", "added", "lost")] == [5, 2, 1, 1, 0]
    assert [each["kernel"] for each in diff["kernels"]] == ["RmsNorm", "hcom_allReduce_", "MatMulV2"]
    [change] = diff["kernels"][2]["changes"]
    assert (change["case"], change["old_us"], change["new_us"]) == (inputs(64), 100, 120)
    assert diff["kernels"][1]["changes"][0]["noise"] == pytest.approx(1 - 1 / (1 + 0.04 * 2**0.5))
    assert diff["kernels"][2]["added"] == [inputs(256)]


def test_the_text_names_the_changes_and_the_lost_rows(store, opledger):
    printed = " ".join(opledger("diff", "current", "previous", "--store", store).out.split())
    assert "5 compared, 1 slower, 2 faster, 0 added, 1 lost" in printed
    assert "-50.0%" in printed and f"lost: MatMulV2 {inputs(256)}" in printed


def test_the_text_ranks_slowdowns_by_themselves(store, opledger):
    printed = opledger("diff", "--store", store, "--top", 1).out
    assert re.search(r"slower +old us.*\+\d.*faster +old us.* -\d", printed, re.DOTALL)


def test_a_row_that_was_not_measured_again_is_no_part_of_the_typical_change(tmp_path, opledger):
    night(tmp_path, product(64, 10.0), product(128, 20.0), product(256, 40.0))
    night(tmp_path, product(64, 50.0), product(128, 100.0))
    [kernel] = opledger("diff", "--store", tmp_path, "--json").json["diffs"][0]["kernels"]
    assert (kernel["compared"], kernel["typical_change"]) == (3, pytest.approx(4))


def test_a_trace_orders_changes_by_their_effect(store, opledger, tmp_path):
    path = trace(tmp_path / "trace.json", (64, 3), (96, 2), (192, 1), (4096, 2))
    [diff] = opledger("diff", "--store", store, "--trace", path, "--json").json["diffs"]
    first = diff["kernels"][0]
    # The interpolated M=96 is half of the row M=64.
    assert (first["kernel"], first["effect_us"]) == ("MatMulV2", (3 + 2 / 2) * 20)
    assert diff["trace"] == {
        "old_us": 900,
        "new_us": 1046,
        "change": pytest.approx(80 / 900),
        "share": 0.75,
        "lost_ops": [],
    }


def test_a_trace_is_priced_from_the_row_that_the_simulator_takes(opledger, tmp_path):
    """The trace's product is planned as bf16 with an (N, K) weight. The simulator also takes fp32 and (K, N)."""
    for name, microseconds in (("old", 10), ("new", 20)):
        own = f'"64,1024;1024,512",FLOAT;FLOAT,ND;ND,"64,512",FLOAT,{microseconds}'
        foreign(tmp_path / name, MatMulV2=[HEADER, foreign_product(128, 900), own, foreign_product(32, 100)])
    [diff] = opledger("diff", "old", "new", "--trace", trace(tmp_path / "trace.json", (64, 3)), "--json").json["diffs"]
    assert (diff["trace"]["old_us"], diff["trace"]["new_us"], diff["kernels"][0]["effect_us"]) == (30, 60, 30)


@pytest.mark.parametrize(
    ("arguments", "calls", "status"),
    [
        (["--fail-above", "50%"], None, 1),
        (["--fail-above", "150%"], None, 0),
        (["--fail-above", "25%"], [(64, 1)], 0),
        (["--fail-above", "15%"], [(64, 1)], 1),
        (["--fail-above", "2%"], [(128, 1)], 1),
        (["--fail-above", "2%", "--min-change", "5%"], [(128, 1)], 0),
        (["--fail-above", "2%"], [(192, 1)], 0),
        (["--fail-above", "50%"], [(4096, 1)], 1),
        (["--fail-on-lost"], None, 0),
        (["current", "previous", "--fail-on-lost"], None, 1),
        (["current", "previous", "--fail-on-lost"], [(64, 1)], 0),
        (["current", "previous", "--fail-on-lost"], [(256, 1)], 1),
    ],
)
def test_thresholds_fail_a_job(store, opledger, tmp_path, arguments, calls, status):
    traces = ["--trace", trace(tmp_path / "trace.json", *calls)] if calls else []
    result = opledger("diff", *arguments, *traces, "--store", store, "--json")
    assert (result.status, result.json["ok"], len(result.json["failures"])) == (status, not status, status)


def test_stacks_snapshots_and_directories_can_be_named(tmp_path, opledger):
    night(tmp_path, product(64, 100.0))
    first = snapshots.current(store_at(tmp_path))
    night(tmp_path, product(64, 50.0), stack=NEWER)

    def totals(*sides):
        diffs = opledger("diff", *sides, "--store", tmp_path, "--json").json["diffs"]
        return [(each["compared"], each["faster"], each["added"]) for each in diffs]

    for old in (A3, "cann8.5", f"{first}:{A3}", tmp_path / "database" / str(A3)):
        assert totals(old, "cann9") == [(1, 1, 0)]
    assert totals(first) == [(1, 0, 0), (0, 0, 1)]
    assert totals("--stack", "cann8.5") == totals(tmp_path / "database" / str(A3)) == [(1, 0, 0)]


def test_mapping_changes_are_listed_without_their_remarks(tmp_path, opledger):
    old = foreign(
        tmp_path / "old",
        "{a.default: {kernel_type: A}, b.default: {kernel_type: B, notes: x}, c.default: {kernel_type: C}}",
    )
    new = foreign(
        tmp_path / "new", "{a.default: {kernel_type: A2}, b.default: {kernel_type: B}, d.default: {zero_cost: true}}"
    )
    assert opledger("diff", old, new).out.split("mapping:")[1].strip().split("\n  ") == [
        'a.default: kernel_type: "A" -> "A2"',
        'c.default: removed {"kernel_type": "C"}',
        'd.default: added {"zero_cost": true}',
    ]


def test_another_writers_rows_are_compared_with_ours(store, tmp_path, opledger):
    lines = [f"{HEADER},Runtime writer", *(f"{foreign_product(m, time)},theirs" for m, time in ((64, 60), (32, 5)))]
    [diff] = opledger("diff", foreign(tmp_path / "theirs", MatMulV2=lines), store, "--json").json["diffs"]
    assert (diff["compared"], diff["slower"], diff["lost"]) == (1, 1, 1)


def test_a_row_remeasured_in_another_dtype_is_not_a_change_and_cannot_pass_a_threshold(tmp_path, opledger):
    night(tmp_path, product(64, 100.0, dtype="fp16"))
    night(tmp_path, product(64, 10.0), stack=CPU)
    result = opledger("diff", A3, CPU, "--store", tmp_path, "--fail-above", "10%")
    assert result.status == 1 and "0 compared, 0 slower, 0 faster, 1 added, 1 lost" in result.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--fail-above", "0.1"], "write a percentage"),
        (["nonsense"], "is not a directory, a snapshot"),
        (["current:nonsense"], "has no stack like"),
        (["."], "holds no op_mapping.yaml"),
        (["--store", "empty"], "has no snapshot"),
    ],
)
def test_what_cannot_be_compared_is_refused(store, opledger, arguments, cause):
    result = opledger("diff", "--store", store, *arguments)
    assert result.status == 2 and cause in result.err


def test_the_first_snapshot_has_no_previous(tmp_path, opledger):
    night(tmp_path, product(64, 100.0))
    assert "is the oldest" in opledger("diff", "--store", tmp_path).err
