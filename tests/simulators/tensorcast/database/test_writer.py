"""What is published gives the simulator each row's own number back."""

import itertools
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from made_up import A3, A3_CALIBRATED, CPU, case, record, rows, timed

from opledger.core.case import Case
from opledger.core.collective import TABLE_COLUMNS, Collective
from opledger.core.measurement import Measurement
from opledger.core.tensors import from_cells, parse_specs
from opledger.simulators.tensorcast.database.verify import verify_tree
from opledger.storage import ledger
from opledger.storage.location import store_at
from opledger.tasks.publishing.publish import publish

DURATIONS = ("Average Duration(us)", "Profiling Average Duration(us)")


@pytest.fixture
def store(tmp_path):
    return store_at(tmp_path / "store")


def table(store, kernel, stack=CPU):
    directory = store.database / str(stack)
    if kernel.startswith("hcom_"):
        directory /= yaml.safe_load((directory / "op_mapping.yaml").read_text())["communication_data_ref"]
    return rows(directory / f"{kernel}.csv") if (directory / f"{kernel}.csv").exists() else []


def column(store, kernel, heading="Average Duration(us)", stack=CPU):
    return [float(row[heading]) for row in table(store, kernel, stack)]


def checks(publication):
    return {finding.check for finding in publication.findings}


def first_match(candidates, heading, sizes):
    """The simulator's rule for products and elementwise kernels: the first row that fits, even if it is padded."""

    def fits(own, asked):
        return asked in (own, *(math.ceil(own / block) * block for block in (16, 32, 64, *[8] * (own >= 64))))

    for row in candidates:
        if all(map(fits, map(int, row[heading].replace(";", ",").split(",")), sizes)):
            return next(float(row[name]) for name in DURATIONS if row.get(name))


SIZES = st.sampled_from([1, 2, 15, 16, 17, 32, 48, 60, 64, 65, 72, 128])
WHENCE = st.tuples(st.sampled_from(["microbench", "profile"]), st.sampled_from(["MatMulV2", "MatMulV3"]))


@settings(max_examples=20, phases=[Phase.generate])
@given(st.dictionaries(st.tuples(SIZES, st.sampled_from([1, 16, 64])), WHENCE, min_size=8, max_size=25))
# Repeating the row of 72 in the first file makes it shadow that of 128.
@example({(65, 16): ("profile", "MatMulV2"), (72, 16): ("microbench", "MatMulV3"), (128, 16): ("profile", "MatMulV3")})
def test_no_row_is_answered_by_a_smaller_one_that_pads_to_it(shapes):
    with tempfile.TemporaryDirectory() as directory:
        store, times = store_at(directory), dict(zip(shapes, itertools.count(10.0), strict=False))
        measurements = []
        for (m, n), (source, kernel) in shapes.items():
            both = case(kernel, f"bf16[{m},256]; bf16[{n},256]"), case("Add", f"bf16[{m},9,{n}]; bf16[{m},9,{n}]")
            measurements += (timed(each, times[m, n], source=source) for each in both)
        record(store, A3, *measurements)
        publish(store)
        entry = yaml.safe_load((store.database / str(A3) / "op_mapping.yaml").read_text())["operator_mappings"]
        kernels = [entry["aten.mm.default"]["kernel_type"], *entry["aten.mm.default"]["alternate_kernel_types"]]
        files = (sorted(table(store, kernel, A3), key=lambda row: not row[DURATIONS[0]]) for kernel in kernels)
        products, sums = list(itertools.chain(*files)), table(store, "Add", A3)
        for (m, n), microseconds in times.items():
            same_weight = [row for row in products if row["Input Shapes"].endswith(f";{n},256")]
            assert first_match(same_weight, "Input Shapes", (m, 256, n, 256)) == microseconds
            assert first_match(sums, "Output Shapes", (m, 9, n)) == microseconds
        assert [finding for finding in verify_tree(store.root) if finding.severity == "error"] == []


def test_the_newest_good_value_stands_and_a_failure_removes_nothing(store):
    norm = case("RmsNorm", "bf16[4,64]; bf16[64]")
    for measurement in (timed(norm, 5), timed(norm, 7), timed(norm, 1, status="wrong", reason="differs")):
        record(store, CPU, measurement)
    publish(store)
    assert column(store, "RmsNorm") == [7]


def test_a_kernel_without_a_good_value_has_no_file(store):
    crashed = Measurement(case("SwiGlu", "bf16[4,64]"), "crashed", 0, reason="killed")
    record(store, CPU, timed(case("RmsNorm", "bf16[4,64]; bf16[64]"), 5), crashed)
    publish(store)
    assert [path.name for path in (store.database / str(CPU)).glob("*.csv")] == ["RmsNorm.csv"]


@pytest.mark.parametrize("kernel", ["Add", "MatMulV2"])
def test_of_two_dtypes_on_one_key_bf16_is_published(store, kernel):
    shapes = "{0}[4,64]; {0}[4,64]"
    record(store, CPU, timed(case(kernel, shapes.format("bf16")), 3), timed(case(kernel, shapes.format("fp32")), 9))
    assert "same-key" in checks(publish(store))
    assert column(store, kernel) == [3]


def test_float16_is_spelled_as_the_simulator_asks_and_says_what_it_was(store):
    record(store, CPU, timed(case("RmsNorm", "fp16[4,64]; fp16[64]"), 5))
    assert "dtype-spelling" in checks(publish(store))
    (row,) = table(store, "RmsNorm")
    assert (row["Input Data Types"], row["Measured Data Types"]) == ("DT_BF16;DT_BF16", "FLOAT16;FLOAT16")


def test_a_hole_before_a_compared_input_is_closed(store):
    record(store, A3, timed(Case.of("Holed", parse_specs("bf16[4]; -; int8[2]"), parse_specs("bf16[4]")), 5))
    publish(store)
    (row,) = table(store, "Holed", A3)
    assert (row["Input Shapes"], row["Input Data Types"]) == ("4;2", "DT_BF16;INT8")


def test_every_variant_of_a_kernel_that_the_simulator_never_opens_is_published(store):
    tensor = parse_specs("fp16[4096]")
    record(store, A3, *(timed(Case.of("Mine", tensor, tensor, {"tile": tile}), tile) for tile in (128, 256)))
    publish(store)
    assert {row["Runtime tile"] for row in table(store, "Mine", A3)} == {"128", "256"}
    assert [finding for finding in verify_tree(store.root) if finding.severity == "error"] == []


def test_a_backward_product_does_not_answer_the_forward_one_of_its_shapes(store):
    backward = Case.of("MatMulV2", parse_specs("bf16[32,4096]; bf16[32,4096]"), parse_specs("bf16[4096,4096]"))
    record(store, A3, timed(case("MatMulV2", "bf16[32,4096]; bf16[32,4096]"), 2, source="profile"))
    record(store, A3, timed(backward, 33, source="profile"))
    assert "transposed" in checks(publish(store))
    assert column(store, "MatMulV2", DURATIONS[1], A3) == [2]
    assert {finding.severity for finding in verify_tree(store.root)} == {"info"}


def test_a_damaged_manifest_is_named_and_costs_no_row(store, opledger, caplog):
    manifest = store.runs / record(store, A3, timed(case("SwiGlu", "bf16[4,64]"), 5)) / "manifest.json"
    manifest.parent.mkdir(parents=True)
    manifest.touch()
    result = opledger("publish", "--store", store.root)
    assert (result.status, f"{manifest} is damaged" in caplog.text + result.err, len(table(store, "SwiGlu", A3))) == (
        0,
        True,
        1,
    )


def test_a_row_without_shapes_is_left_out_because_the_simulator_raises_on_it(store):
    shapeless = Case.of("Add", from_cells("", "FLOAT", "ND"), from_cells("", "FLOAT", "ND"))
    record(store, A3, timed(shapeless, 5, source="profile"), timed(case("SwiGlu", "bf16[4,64]"), 5))
    assert "unmatchable" in checks(publish(store))
    assert table(store, "Add", A3) == []


def attention(tokens, context):
    inputs = f"bf16[{tokens},8,128]; bf16[256,128,512]; bf16[256,128,512]"
    return case("FusedInferAttentionScore", inputs, avg_seq_len=context)


def test_attention_rows_of_one_shape_are_told_apart_by_their_context(store):
    record(store, CPU, timed(attention(4, 128), 20), timed(attention(4, 1024), 900))
    publish(store)
    published = table(store, "FusedInferAttentionScore")
    assert {row["Runtime avg_seq_len"]: row["Average Duration(us)"] for row in published} == {
        "128": "20",
        "1024": "900",
    }


def test_of_rival_attention_rows_that_cannot_be_respelled_the_newer_runs_is_served(store):
    def without_batch(case):
        return Case.of(case.kernel_type, case.inputs, case.outputs, {**case.attrs, "batch_size": None})

    record(store, CPU, timed(without_batch(attention(4, 128)), 20))
    record(store, CPU, timed(attention(16, 128), 80))
    assert "attention-padding" in checks(publish(store))
    assert column(store, "FusedInferAttentionScore") == [80]


def test_a_whole_model_timing_stands_beside_a_microbenchmark_and_never_in_its_place(store):
    norm = case("RmsNorm", "bf16[4,64]; bf16[64]")
    record(store, A3, timed(norm, 5))
    record(store, A3, timed(norm, 8, source="profile"))
    publish(store)
    assert [column(store, "RmsNorm", heading, A3) for heading in DURATIONS] == [[5], [8]]


def test_text_from_a_capture_is_no_formula(store):
    record(store, A3, timed(case("SwiGlu", "bf16[4,64]"), 5, core_type="=1+1"))
    publish(store)
    assert table(store, "SwiGlu", A3)[0]["Accelerator Core"] == "'=1+1"


def reduction(microseconds, size=2, tier=0, dtype="bf16", op="all_reduce", ranks=None):
    return timed(Collective(op, dtype, 4096, size, tier).case, microseconds, ranks=ranks or tuple(range(size)))


def test_a_communication_table_has_the_contracts_columns_and_one_row_for_a_key(store):
    for measurement in (reduction(100), reduction(8), reduction(50, dtype="fp32")):
        record(store, CPU, measurement)
    publish(store)
    (row,) = table(store, "hcom_allReduce_")
    assert list(row.items()) == list(zip(TABLE_COLUMNS, ["4096", "2", "DT_BF16", "0", "8.00", "0.51"], strict=True))


@pytest.mark.parametrize(
    ("op", "size", "kernel", "added"),
    [
        ("all_reduce", 16, "hcom_allReduce_", 7.7),
        ("all_gather", 16, "hcom_allGather_", 14.6),
        ("reduce_scatter", 8, "hcom_reduceScatter_", 2),
        ("all_reduce", 8, "hcom_allReduce_", 0),
    ],
)
def test_dispatch_overhead_is_added_on_export_and_only_where_it_is_declared(store, op, size, kernel, added):
    for stack in (A3, A3_CALIBRATED):
        record(store, stack, reduction(100, size, 1, op=op), grid=(48, 8, 2))
    publish(store)
    assert column(store, kernel, "Duration(us)", A3_CALIBRATED) == [100 + added]
    assert column(store, kernel, "Duration(us)", A3) == [100]
    assert ledger.read(ledger.parts(store, A3_CALIBRATED), ["median_us"])["median_us"].to_pylist() == [100]


def test_collectives_of_an_earlier_grid_are_not_published_under_a_tier_that_they_lost(store):
    record(store, CPU, reduction(10), grid=(2,))
    record(store, CPU, reduction(70, tier=1), grid=(2, 2))
    assert "grid-changed" in checks(publish(store))
    assert [(row["topology_tier"], row["Duration(us)"]) for row in table(store, "hcom_allReduce_")] == [("1", "70.00")]


def test_a_stack_that_measured_no_collective_is_not_given_another_devices_or_librarys(store):
    others = replace(A3, device="ATLAS_800_A2_376T_64G"), replace(A3, version="vllm0.13.0_torch2.8.0_cann8.3")
    record(store, A3, reduction(10, tier=2), grid=(48, 8, 2))
    for stack in others:
        record(store, stack, timed(case("SwiGlu", "bf16[4,64]"), 5), grid=())
    publish(store)
    assert [column(store, "hcom_allReduce_", "Duration(us)", stack) for stack in (A3, *others)] == [[10], [], []]


def test_a_cpu_database_says_whose_names_and_whose_times_it_has(store):
    record(store, CPU, reduction(10))
    publish(store)
    header = Path(store.database, str(CPU), "op_mapping.yaml").read_text().partition("\nversion:")[0]
    assert "kernel names are Ascend's" in header
    assert "times are CPU_test's own" in header
