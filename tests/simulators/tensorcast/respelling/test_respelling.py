"""Re-spelled rows: what the simulator is shown, and that opledger's own readers still see what was measured.

`test_real_workloads.py` puts the same tables to the real reader.
"""

import csv

import pytest
import yaml
from made_up import A3_CALIBRATED, CPU, case, record, rows, timed
from simulated import CATALOGUE, Planner, latent_attention

from opledger import Database
from opledger.core.case import Case
from opledger.core.tensors import from_cells
from opledger.simulators.tensorcast.database.verify import verify
from opledger.simulators.tensorcast.mapping.generate import mapping_for
from opledger.simulators.tensorcast.mapping.rules.user import save_answers_ranges
from opledger.simulators.tensorcast.workloads.shadows import shadow_findings
from opledger.storage import ledger
from opledger.storage.location import store_at
from opledger.tasks.publishing.publish import publish

ATTENTION = "FusedInferAttentionScore"


@pytest.fixture
def store(tmp_path):
    return store_at(tmp_path / "store")


def attention(batch, length, new=1):
    inputs = f"bf16[{batch * new},4,64]; bf16[4096,128,128]; bf16[4096,128,128]"
    return case(ATTENTION, inputs, avg_seq_len=length, batch_size=batch)


def experts(tokens, depth, width):
    return case("GroupedMatmul", "; ".join([f"bf16[{tokens},{depth}]"] * 2 + [f"bf16[{depth},{width}]"] * 2), experts=2)


def published(store, *times, stack=CPU, ranges=False):
    record(store, stack, *(timed(each, us, bytes_moved=sum(spec.nbytes for spec in each.inputs)) for each, us in times))
    if ranges:
        save_answers_ranges(store.rules(stack))
    publication = publish(store)
    directory = store.database / str(stack)
    return directory, yaml.safe_load((directory / "op_mapping.yaml").read_text()), publication.findings


def copies(directory):
    """The time of each copy, by its written tokens, its batch and its KV length."""
    return {
        (
            int(row["Input Shapes"].split(",")[0]),
            int(row["Runtime batch_size"]),
            int(row["Runtime avg_seq_len"]),
        ): float(row["Median Duration(us)"])
        for row in rows(directory / f"{ATTENTION}.csv")
        if row["Respelled"]
    }


def errors(directory):
    return [finding.check for finding in verify(directory) if finding.severity == "error"]


def test_batch_1_and_batch_16_each_keep_their_time_and_the_batches_between_are_interpolated(store):
    directory, mapping, findings = published(store, (attention(1, 513), 100), (attention(16, 513), 1600))

    assert copies(directory) == {(batch, batch, 513): 100 * batch for batch in range(1, 17)}
    assert {row["Average Duration(us)"] for row in rows(directory / f"{ATTENTION}.csv")} == {""}
    assert mapping["respelled"][ATTENTION]["from"] == [ATTENTION]
    assert ([each for each in findings if each.severity != "info"], errors(directory)) == ([], [])


def test_rows_without_a_rival_stay_as_they_were_so_that_they_answer_without_interpolation(store):
    directory, mapping, _ = published(
        store, (attention(1, 513), 100), (attention(8, 513), 800), (attention(16, 900), 7)
    )

    assert [row["Average Duration(us)"] for row in rows(directory / f"{ATTENTION}.csv")] == ["7", "800", "100"]
    assert "respelled" not in mapping


def test_requests_that_share_out_the_same_tokens_differently_are_both_published(store):
    directory, _, _ = published(store, (attention(8, 600), 80), (attention(4, 600, new=2), 50))

    assert copies(directory) == {(8, 8, 600): 80, (8, 4, 600): 50}


def test_a_prefill_has_copies_at_both_ends_of_each_band_which_follow_its_quadratic_growth(store):
    times = [(attention(1, length, new=length), length**2) for length in (128, 256)]
    directory, _, _ = published(store, *times, ranges=True)

    lengths = {128: [128], 192: [129, 192], 256: [193, 256]}
    expected = {(band, 1, length): length**2 for band, own in lengths.items() for length in own}
    assert copies(directory) == pytest.approx(expected)


def test_nothing_is_extrapolated_where_one_batch_was_measured_to_a_longer_context(store):
    times = [(attention(1, 100), 1), (attention(1, 300), 3), (attention(3, 100), 3), (attention(3, 200), 6)]
    directory, _, _ = published(store, *times, ranges=True)

    assert {length: us for (_, batch, length), us in copies(directory).items() if batch == 2} == {100: 2, 200: 4}


def test_verify_fails_on_an_exact_row_among_respelled_ones_and_on_a_missing_copy(store, tmp_path):
    norms = [(case("AddRmsNormBias", f"bf16[{n},64]; bf16[{n},64]; bf16[64]"), n) for n in (2, 8)]
    directory, _, _ = published(store, (attention(1, 513), 100), (attention(16, 513), 1600), *norms)
    table = rows(directory / f"{ATTENTION}.csv")
    table[1]["Average Duration(us)"] = "100"
    with (directory / f"{ATTENTION}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table)
    (directory / "respelled_add_rms_norm.csv").unlink()

    assert sorted(errors(directory)) == ["attention-padding", "file", "stale-copies"]


@pytest.mark.parametrize(
    ("table", "edit"),
    [
        (ATTENTION, lambda text: "".join(text.splitlines(True)[:3])),
        (ATTENTION, lambda text: text.replace(",1600", ",999", 1)),
        ("respelled_add_rms_norm", lambda text: text.splitlines(True)[0]),
        ("AddRmsNormBias", lambda text: text.replace(",777,", ",999,")),
    ],
)
def test_verify_fails_where_the_copies_are_not_those_of_the_measured_rows(store, table, edit):
    norms = [(case("AddRmsNormBias", f"bf16[{n},64]; bf16[{n},64]; bf16[64]"), us) for n, us in ((2, 5), (8, 777))]
    directory, _, _ = published(store, (attention(1, 513), 100), (attention(16, 513), 1600), *norms)
    path = directory / f"{table}.csv"
    path.write_text(edit(path.read_text()))

    assert errors(directory) == ["stale-copies"]


def latent(planner, batch, new):
    return next(each for each in planner.cases(latent_attention(batch, new, 512)) if each.kernel_type == ATTENTION)


@pytest.mark.parametrize(
    "rivals",
    [
        lambda planner: [latent(planner, batch, new) for batch in (1, 2, 4) for new in (2, 4)],
        lambda _: [case("MatMulV2", f"{dtype}[8,192]; {dtype}[8,192]") for dtype in ("fp32", "bf16")],
        lambda _: [
            attention(1, 600),
            case(ATTENTION, "bf16[500,4,64]; bf16[99,128,128]; bf16[99,128,128]", avg_seq_len=600, batch_size=3),
        ],
        lambda _: [experts(2, *shape) for shape in ((64, 256), (128, 64), (96, 256), (128, 96))],
    ],
    ids=["MLA with 1 and 3 predicted tokens", "routers in two dtypes", "a mixed batch", "experts of two models"],
)
def test_what_no_spelling_tells_apart_fails_plan_and_verify_and_is_a_warning_of_publish(store, tmp_path, rivals):
    cases = rivals(Planner(tmp_path))
    planned = list(shadow_findings(cases, (), (), mapping_for(CPU, tmp_path, ranges=True), CATALOGUE))
    directory, _, findings = published(store, *((each, 5) for each in cases), ranges=True)

    assert [(finding.check, finding.severity) for finding in planned] == [("shadowed", "error")]
    assert {finding.check for finding in findings if finding.severity == "warning"} == {"shadowed"}
    assert set(errors(directory)) == {"shadowed"}


def test_an_imported_table_keeps_answering_unless_the_stack_answers_ranges_and_then_a_warning_says_so(store):
    kernel, inputs, _ = FUSED["reshape_and_cache"]
    theirs = Case.of("reshape_and_cache_200000000", case(kernel, inputs.format(5)).inputs)
    record(store, A3_CALIBRATED, timed(theirs, 5, source="database"))
    writes = [(case(kernel, inputs.format(n)), n) for n in (3, 8)]

    assert "respelled" not in published(store, *writes, stack=A3_CALIBRATED)[1]
    _, _, findings = published(store, *writes, stack=A3_CALIBRATED, ranges=True)
    assert [each.place.split("/")[-1] for each in findings if each.check == "unanswered"] == [
        f"{theirs.kernel_type}.csv"
    ]


def test_an_imported_row_whose_first_input_is_blank_does_not_stop_a_publication(store):
    odd = Case.of("SwiGlu", from_cells(";4,8", ";DT_BF16", ";ND"))
    record(store, CPU, timed(odd, 5, source="database"))
    assert published(store, (case("SwiGlu", "bf16[3,128]"), 3), ranges=True)[0].is_dir()


def test_a_product_with_a_bias_gets_copies_and_a_plain_one_does_not(store):
    biased = [(case("MatMulV2", f"bf16[96]; bf16[{n},64]; bf16[64,96]"), n) for n in (3, 8)]
    directory, _, _ = published(store, *biased, (case("MatMulV2", "bf16[5,64]; bf16[64,96]"), 5))
    assert [row["Input Shapes"] for row in rows(directory / "respelled_addmm.csv")] == [
        "96;8,64;64,96",
        "96;3,64;64,96",
    ]


FUSED = {
    "add_rms_norm2": ("AddRmsNormBias", "bf16[{0},64]; bf16[{0},64]; bf16[64]", "{0},64"),
    "swiglu": ("SwiGlu", "bf16[{0},128]", "{0},64;{0},64"),
    "reshape_and_cache": (
        "ReshapeAndCacheNdKernel",
        "bf16[{0},1,128]; bf16[{0},1,128]; bf16[{0},128,2,64]; bf16[{0},128,2,64]; int64[{0}]",
        "{0},128",
    ),
    "apply_rope": ("_triton_rope", "bf16[1,{0},4,64]; bf16[1,{0},2,64]", "1,2,{0},64;1,4,{0},64;1,{0},64;1,{0},64"),
}


@pytest.mark.parametrize("op", FUSED)
def test_a_fused_operator_gets_copies_in_the_simulators_shapes_and_keeps_its_measured_table(store, op):
    kernel, measured, shown = FUSED[op]
    directory, mapping, _ = published(
        store, *((case(kernel, measured.format(n)), n) for n in (3, 8)), ranges=op == "apply_rope"
    )

    (table,) = mapping["respelled"]
    entry = mapping["operator_mappings"][f"tensor_cast.{op}.default"]
    assert table in (entry["kernel_type"], *entry.get("alternate_kernel_types", ()))
    assert entry["measured_as"]["kernel_type"] == kernel
    assert list(dict.fromkeys(row["Input Shapes"] for row in rows(directory / f"{table}.csv"))) == [
        shown.format(n) for n in (8, 3)
    ]
    assert len(rows(directory / f"{kernel}.csv")) == 2
    assert errors(directory) == []


def test_a_ropes_copies_never_answer_the_exact_look_up_which_would_ignore_the_querys_heads(store):
    ropes = [(case("_triton_rope", f"bf16[1,{n},8,64]; bf16[1,{n},4,64]"), n) for n in (3, 8)]
    assert "respelled" not in published(store, *ropes)[1]

    directory, _, _ = published(store, (attention(1, 513), 100), (attention(16, 513), 1600))
    assert {row["Average Duration(us)"] for row in rows(directory / "respelled_apply_rope.csv")} == {""}


def test_ropes_that_differ_only_in_their_key_heads_are_all_published(store):
    ropes = [(case("_triton_rope", f"bf16[1,5,8,64]; bf16[1,5,{heads},64]"), heads) for heads in (2, 8)]
    directory, _, _ = published(store, *ropes, ranges=True)
    tables = ("_triton_rope", "respelled_apply_rope")
    assert [len({row["Input Shapes"] for row in rows(directory / f"{name}.csv")}) for name in tables] == [2, 2]


def test_a_row_that_is_published_without_its_empty_slots_gets_its_copy_also_after_an_import(store, opledger, tmp_path):
    sparse = case("SparseAttnSharedkv", "bf16[1,8,512]", cmp_ratio=128, avg_seq_len=701)
    directory, _, findings = published(store, (sparse, 7))
    assert opledger("import", directory.resolve(), "--stack", CPU, "--store", "other").status == 0
    assert opledger("publish", "--store", "other").status == 0

    assert [finding for finding in findings if finding.severity != "info"] == []
    for each in (directory, store_at(tmp_path / "other").database / str(CPU)):
        # The simulator passes the sinks of all ranks' heads, so there is a copy for each TP from 1 to 128.
        assert {row["Input Shapes"] for row in rows(each / "respelled_sparse_attn_sharedkv.csv")} == {
            f"1,1,8,512;2,128,512;{sinks};1,1,133" for sinks in (8, 16, 32, 64, 128, 256, 512, 1024)
        }


def test_an_override_is_never_respelled(store):
    store.rules(CPU).mkdir(parents=True)
    (store.rules(CPU) / "overrides.yaml").write_text(
        "operator_mappings: {tensor_cast.swiglu.default: {kernel_type: SwiGlu}}"
    )
    _, mapping, _ = published(store, *((case("SwiGlu", f"bf16[{n},128]"), n) for n in (3, 8)), ranges=True)
    assert "respelled" not in mapping


def test_experts_that_differ_only_in_their_depth_are_interpolated_by_it(store):
    shapes = [(64, 256), (128, 64), (64, 128), (64, 64)]
    times = [(experts(tokens, *shape), tokens * shape[0]) for shape in shapes for tokens in (2, 4)]
    directory, mapping, findings = published(store, *times, ranges=True)

    second = [row for row in rows(directory / "GroupedMatmul.csv") if row["Respelled"]]
    first = rows(directory / "respelled_gated_experts.csv")
    assert {(row["Input Shapes"].split(";")[1], row["Median Duration(us)"]) for row in second} == {
        (f"{tokens},{depth}", str(tokens * depth)) for depth in (64, 128) for tokens in (2, 4)
    }
    assert {row["Output Shapes"] for row in first} == {"4,128", "8,128", "4,64", "8,64"}
    assert mapping["operator_mappings"]["tensor_cast.grouped_matmul.default"]["kernel_type"] == "GroupedMatmul"
    assert [finding for finding in findings if finding.severity != "info"] == []


def test_experts_that_no_spelling_tells_apart_answer_for_neither_and_say_so(store):
    shapes = [(64, 256), (128, 64), (96, 256), (128, 96)]
    directory, _, findings = published(store, *((experts(2, *shape), 5) for shape in shapes), ranges=True)

    assert rows(directory / "respelled_gated_experts.csv") == []
    assert "shadowed" in {finding.check for finding in findings if finding.severity == "warning"}


@pytest.mark.parametrize("stack", [CPU, A3_CALIBRATED])
def test_query_diff_and_import_see_the_measured_shapes(store, opledger, tmp_path, stack):
    kernel, inputs, _ = FUSED["reshape_and_cache"]
    times = [
        (attention(1, 513), 100),
        (attention(16, 513), 1600),
        *((case(kernel, inputs.format(n)), n) for n in (3, 8)),
    ]
    directory, mapping, _ = published(store, *times, stack=stack, ranges=True)

    asked = opledger("query", ATTENTION, "bf16[16,4,64]", "--attr", "avg_seq_len=513", "--store", store.root, "--json")
    assert opledger("import", directory.resolve(), "--stack", stack, "--store", "other").status == 0
    assert opledger("publish", "--store", "other").status == 0
    other = store_at(tmp_path / "other")
    again = other.database / str(stack)

    assert (asked.json["latency_us"], asked.json["kind"]) == (1600, "exact")
    assert sorted(Database(directory).kernels) == [ATTENTION, kernel]
    assert set(ledger.read(ledger.parts(other, stack), ["case_id"])["case_id"].to_pylist()) == {c.id for c, _ in times}
    assert copies(again) == copies(directory)
    assert yaml.safe_load((again / "op_mapping.yaml").read_text())["respelled"] == mapping["respelled"]
    assert opledger("diff", directory, again).status == 0
