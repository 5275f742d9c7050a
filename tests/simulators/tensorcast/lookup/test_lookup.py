import shutil
import subprocess
import sys

import numpy as np
import pytest
from made_up import A3, CPU, case, timed
from published import HEADER, all_reduce, foreign, foreign_product, inputs, night, product

from opledger import Database, InputError, NotMeasured
from opledger.core.case import Case
from opledger.core.tensors import parse_specs


def decode(requests, context, microseconds):
    blocks = requests * -(-context // 128)
    tensors = f"bf16[{requests},8,128]; bf16[{blocks},128,512]; bf16[{blocks},128,512]"
    return timed(case("FusedInferAttentionScore", tensors, avg_seq_len=context), microseconds)


def custom(kernel, tensors, outputs, microseconds, **attrs):
    return timed(Case.of(kernel, parse_specs(tensors), parse_specs(outputs), attrs), microseconds)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("lookup")
    first = night(root, product(16, 10.0), all_reduce(1024, 20.0), all_reduce(4096, 50.0), all_reduce(1024, 70.0, 1))
    second = night(
        root,
        *(product(64, 40.0, spread=0.08), product(256, 400.0), product(16, 22.0, n=2048)),
        product(128, 7.0, n=768, dtype="fp16"),
        *(timed(case("Add", f"bf16[{t},64]; bf16[{t},64]"), t / 8) for t in (32, 128)),
        *(decode(128, 256, 30.0), decode(128, 1024, 90.0), decode(256, 256, 50.0)),
        timed(case("QuantBatchMatmulV3", "int8[16,512]; int8[1024,512]:nz; fp32[1024]"), 5.0),
        *(custom("Outer", f"bf16[{n}]; bf16[{n}]", f"bf16[{n},{n}]", n * n) for n in (128, 512)),
        *(custom("Tiled", f"bf16[{n}]", f"bf16[{n}]", n, mode=mode) for n, mode in ((128, "a"), (512, "b"))),
        custom("Narrow", "fp32[128]", "fp16[128]", 3.0),
    )
    return root, first, second


@pytest.fixture(scope="module")
def database(store):
    return Database(store[0] / "database" / str(A3))


def test_an_exact_answer_has_its_spread_and_run(database, store):
    answer = database.kernel("MatMulV2", inputs(64))
    assert (answer.kind, answer.latency_us, answer.spread, answer.run_ids) == ("exact", 40.0, 0.08, (store[2],))
    assert (answer.rows[0].outputs, answer.rows[0].source) == ("bf16[64,512]", "microbench")
    assert database.kernel("MatMulV2", " torch.bfloat16 [064, 1024];\tDT_BF16[512,1024]; -") == answer


def test_an_interpolated_answer_names_its_two_nearest_rows(database, store):
    answer = database.kernel("MatMulV2", inputs(28))
    assert (answer.kind, answer.latency_us, answer.spread, answer.run_ids) == ("interpolated", 17.5, 0.08, store[1:])
    assert [row.latency_us for row in answer.rows] == [10.0, 40.0]


@pytest.mark.parametrize(
    ("kernel", "tensors", "attrs", "expected"),
    [
        ("MatMulV2", inputs(16, n=1024), {}, 14.0),
        ("Add", "bf16[64,64]; bf16[64,64]", {}, 8.0),
        ("FusedInferAttentionScore", "bf16[128,8,128]", {"avg_seq_len": np.int64(512)}, 50.0),
        ("FusedInferAttentionScore", "bf16[192,8,128]", {"avg_seq_len": 256, "batch_size": 192}, 40.0),
    ],
)
def test_any_one_size_can_be_interpolated(database, kernel, tensors, attrs, expected):
    answer = database.kernel(kernel, tensors, attrs=attrs)
    assert (answer.kind, answer.latency_us) == ("interpolated", pytest.approx(expected))


@pytest.mark.parametrize(
    ("kernel", "tensors", "attrs", "cause"),
    [
        ("MatMulV2", inputs(257), {}, "largest size is 256 .* does not extrapolate"),
        ("MatMulV2", inputs(15), {}, "smallest size is 16"),
        ("MatMulV2", inputs(32, n=1000), {}, "no row differs from it in one size alone"),
        ("MatMulV2", "bf16[16,1024]", {}, r"the table has .*bf16\[\*,\*\]; bf16"),
        ("MatMulV2", inputs(16), {"blok": 1}, "no attribute blok"),
        ("MatMulV3x", inputs(16), {}, "did you mean MatMulV2"),
        ("Outer", "bf16[256]; bf16[256]", {}, "more than one size"),
        ("Tiled", "bf16[256]", {}, "more than one size"),
        ("FusedInferAttentionScore", "bf16[128,8,128]", {"avg_seq_len": 2048}, "largest size is 1024"),
        ("FusedInferAttentionScore", "bf16[192,8,128]", {"avg_seq_len": 256, "batch_size": 1}, "not measured"),
    ],
)
def test_what_was_not_measured_is_refused_with_the_cause(database, kernel, tensors, attrs, cause):
    with pytest.raises(NotMeasured, match=cause):
        database.kernel(kernel, tensors, attrs=attrs)


def test_float16_rows_published_as_bfloat16_answer_only_for_float16(database):
    assert database.kernel("MatMulV2", inputs(128, 768, "fp16")).latency_us == 7.0
    assert database.kernel("Narrow", "fp32[128]", outputs="fp16[128]").latency_us == 3.0
    for kernel, tensors, outputs in (
        ("MatMulV2", inputs(128, 768), ""),
        ("MatMulV2", inputs(64, dtype="fp16"), ""),
        ("Narrow", "fp32[128]", "bf16[128]"),
    ):
        with pytest.raises(NotMeasured):
            database.kernel(kernel, tensors, outputs=outputs)


def test_inputs_that_the_simulator_ignores_may_be_left_out_but_not_the_layout(database):
    assert database.kernel("QuantBatchMatmulV3", "int8[16,512]; int8[1024,512]:nz").latency_us == 5.0
    with pytest.raises(NotMeasured):
        database.kernel("QuantBatchMatmulV3", "int8[16,512]; int8[1024,512]")


def test_a_malformed_or_incomplete_question_is_an_input_error(database):
    with pytest.raises(InputError, match="is not a tensor"):
        database.kernel("MatMulV2", "16x1024")
    with pytest.raises(InputError, match="needs the attribute avg_seq_len"):
        database.kernel("FusedInferAttentionScore", "bf16[256,8,128]")
    with pytest.raises(InputError, match="giving topology_tier"):
        database.collective("all_reduce", 1024, 2)


def test_collectives_are_answered_with_their_spread_and_run(database, store):
    exact = database.collective("all_reduce", 1024, 2, tier=1, dtype="bfloat16")
    assert (exact.kind, exact.latency_us, exact.spread, exact.run_ids) == ("exact", 70.0, 0.04, (store[1],))
    between = database.collective("all_reduce", 2048, 2, tier=2)
    assert (between.kind, between.latency_us) == ("interpolated", pytest.approx(30.0))


@pytest.mark.parametrize(
    ("size", "ranks", "options"), [(8192, 2, {}), (2048, 4, {}), (2048, 2, {"tier": 1}), (4096, 2, {"dtype": "fp16"})]
)
def test_a_collective_of_another_group_dtype_or_range_is_refused(database, size, ranks, options):
    with pytest.raises(NotMeasured):
        database.collective("all_reduce", size, ranks, **{"tier": 2} | options)


def test_an_attribute_that_equals_the_message_size_is_still_no_size(tmp_path):
    lines = ["message_bytes,num_devices,topology_tier,Duration(us)", "2,2,0,5", "8,8,0,9"]
    with pytest.raises(NotMeasured):
        Database(foreign(tmp_path / "db", hcom_allReduce_=lines)).collective("all_reduce", 4, 4)


def test_an_edited_collective_loses_its_origin(tmp_path):
    night(tmp_path, all_reduce(1024, 20.0), all_reduce(4096, 50.0))
    copy = shutil.copytree(tmp_path / "database", tmp_path / "copy")
    [table] = copy.glob("*/hccl/*/*.csv")
    table.chmod(0o644)
    table.write_text(table.read_text().replace("20.00", "21.00"))
    edited, kept = (Database(copy).collective("all_reduce", size, 2) for size in (1024, 4096))
    assert (edited.latency_us, edited.spread, edited.run_ids, kept.spread) == (21.0, None, (), 0.04)


def test_another_writers_database_is_read_as_the_simulator_reads_it(tmp_path):
    rows = [foreign_product(16, 0), foreign_product(16, 10), foreign_product(16, 99), "N/A,N/A,N/A,N/A,N/A,4"]
    rows.append('"16,1024;8,1024",DT_BF16,ND,,,3')
    eight_bit = '"8,64;32,64",FLOAT8_E4M3FN;FLOAT8_E4M3FN,ND;ND,,,2'
    database = Database(foreign(tmp_path / "db", MatMulV2=[HEADER, *rows, eight_bit], Empty=[HEADER]))
    answer = database.kernel("MatMulV2", inputs(16))
    assert (answer.latency_us, answer.spread, answer.run_ids, answer.rows[0].source) == (10.0, None, (), "database")
    assert database.kernel("MatMulV2", "FLOAT8_E4M3FN[8,64]; FLOAT8_E4M3FN[32,64]").latency_us == 2.0
    assert database.kernels == ["Empty", "MatMulV2"]
    with pytest.raises(NotMeasured):
        database.kernel("MatMulV2", "bf16[16,1024]")
    with pytest.raises(NotMeasured, match="no rows"):
        database.kernel("Empty", "bf16[1]")


def test_an_open_database_stays_with_its_snapshot(tmp_path):
    night(tmp_path, product(16, 10.0))
    opened = Database(tmp_path)
    night(tmp_path, product(16, 20.0))
    assert [each.kernel("MatMulV2", inputs(16)).latency_us for each in (opened, Database(tmp_path))] == [10.0, 20.0]


def test_one_stack_of_several_must_be_named(tmp_path, opledger):
    night(tmp_path, product(16, 10.0))
    night(tmp_path, product(16, 30.0), stack=CPU)
    with pytest.raises(InputError, match="holds 2 stacks"):
        Database(tmp_path)
    assert opledger("query", "MatMulV2", inputs(16), "--store", tmp_path).status == 2
    assert opledger("query", "MatMulV2", inputs(16), "--store", tmp_path, "--stack", "CPU").out.startswith("30.000 us")


def test_query_prints_the_answer_and_its_rows(store, opledger):
    answer = opledger("query", "all_reduce", "--bytes", "4KiB", "--ranks", 2, "--store", store[0], "--json").json
    assert (answer["kind"], answer["latency_us"], answer["spread"], answer["run_ids"]) == (
        "exact",
        50,
        0.04,
        [store[1]],
    )
    attention = ("FusedInferAttentionScore", "bf16[128,8,128]", "--attr", "avg_seq_len=512")
    printed = opledger("query", *attention, "--database", store[0] / "database" / str(A3)).out
    assert printed.startswith(f"50.000 us, interpolated, on {A3}") and printed.count(store[2]) == 2


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["MatMulV2", inputs(999)], 1),
        (["MatMulV2", inputs(28), "--exact"], 1),
        (["MatMulV2", inputs(16), "--dtype", "fp16"], 2),
        (["MatMulV2", inputs(16), "--attr", "novalue"], 2),
        (["MatMulV2", inputs(16), "--database", "nowhere"], 2),
        (["all_reduce", "--bytes", "lots", "--ranks", 2], 2),
        (["all_reduce", "--bytes", "9" * 30, "--ranks", 2], 2),
    ],
)
def test_query_refuses_in_one_line(store, opledger, arguments, status):
    result = opledger("query", *arguments, "--store", store[0])
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)


def test_looking_up_needs_neither_prefect_nor_torch(store):
    script = """
import sys, opledger
from opledger.cli.main import app
assert not {"pandas", "numpy", "pyarrow"} & set(sys.modules)
print(opledger.Database(sys.argv[1]).kernel("MatMulV2", sys.argv[2]).latency_us)
app(["query", "MatMulV2", sys.argv[2], "--store", sys.argv[1]], standalone_mode=False)
assert not {"prefect", "torch"} & set(sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, store[0], inputs(16)], text=True)
    assert printed.startswith("10.0\n10.000 us, exact")
