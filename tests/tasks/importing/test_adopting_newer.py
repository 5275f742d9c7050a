"""Databases for the newer reader, and with modes and keys that no reader has yet."""

import datetime
import math
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from made_up import A3, case, record, rows, timed
from newer_database import ENTRIES, TABLES, V23, V27, compressor, experts, line, write_newer
from synthetic_capture import Kernel, Prof
from their_database import AVERAGE, collective, norm, product, write_database

from opledger import Database, NotMeasured
from opledger.core.collective import Collective
from opledger.simulators.tensorcast.database.verify import verify
from opledger.storage.location import store_at
from opledger.tasks.importing.database import import_database
from opledger.tasks.publishing.publish import publish

THEIRS, STORE = Path("theirs"), Path("opledger-store")
COLLECTIVES = ("hcom_allReduce_", "hcom_alltoallv_")


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def adopt(directory, stack, store=STORE):
    """Imports and publishes. Returns the import's findings."""
    result = import_database(store_at(store), stack, directory)
    assert publish(store_at(store)).rows
    return result.findings


def published(stack, store=STORE):
    return store / "database" / str(stack)


def mapping(stack, store=STORE):
    return yaml.load((published(stack, store) / "op_mapping.yaml").read_text(), yaml.CSafeLoader)


def table(stack, kernel, store=STORE):
    folder = mapping(stack, store)["communication_data_ref"] if kernel.startswith("hcom_") else "."
    return rows(published(stack, store) / folder / f"{kernel}.csv")


def assert_intact(written, got):
    """Every cell comes back, in its line. A time of 0 means none."""

    def plain(heading, cell):
        return float(cell or 0) if heading.endswith("Duration(us)") else str(cell).strip('"')

    assert len(written) == len(got)
    for theirs, ours in zip(written, got, strict=True):
        for heading, cell in theirs.items():
            assert plain(heading, ours.get(heading, "")) == plain(heading, cell), heading


def assert_entries_intact(written, got):
    for op, entry in written.items():
        assert {key: value for key, value in got["operator_mappings"][op].items() if key != "origin"} == entry


def override(stack, text):
    store_at(STORE).rules(stack).mkdir(parents=True, exist_ok=True)
    (store_at(STORE).rules(stack) / "overrides.yaml").write_text(text)


def messages(findings, check):
    return " ".join(each.message for each in findings if each.check == check and each.severity == "warning")


@pytest.mark.parametrize("stack", [V23, V27], ids=lambda stack: stack.version[:8])
def test_entries_and_rows_come_back_as_they_were_and_again_from_our_copy(stack):
    warned = messages(adopt(write_newer(THEIRS, stack), stack), "unknown-key")
    assert all(entry["query_mode"] in warned for entry in ENTRIES[stack].values() if "query_mode" in entry)
    assert [each for each in verify(published(stack)) if each.severity == "error"] == []
    adopt(published(stack), stack, Path("second"))
    for store in (STORE, Path("second")):
        ours = mapping(stack, store)
        assert (ours["reader"], ours["communication_data_ref"]) == ("04861ff", f"../../{stack.communication_library}/")
        assert_entries_intact(ENTRIES[stack], ours)
        for kernel, written in TABLES[stack].items():
            assert_intact(written, table(stack, kernel, store))


def test_unknown_modes_and_keys_at_every_level_are_kept_with_one_warning(opledger):
    entries = {
        "tensor_cast.next.default": {"kernel_type": "Next", "query_mode": "v9", "seen": datetime.date(2027, 1, 2)},
        "tensor_cast.rms_norm.default": {"kernel_type": "RmsNorm", "decomposer_options": {"deep": {1: 2, "x": 3}}},
        "tensor_cast.all_reduce.default": {"kernel_type": "hcom_allReduce_", "match_algorithm": True},
        "tensor_cast.matmul_all_reduce.default": {"kernel_type": "Unreadable", "query_mode": "mc2"},
    }
    header = {
        "cache_policy": {"warm": [1]},
        "latency_policy": {"floor": math.inf, "kernel_overrides": {"Add": {"trim": 1}}},
    }
    tables = {
        "Next": [{"Tokens": 4, "Skew": "-0.5", AVERAGE: 5}, {"Tokens": 8, "Skew": "1", AVERAGE: 6}],
        "RmsNorm": [norm(1, 3, Tiling="a"), norm(16, 4), norm(1, 5, Tiling="b"), norm(1, 6, Tiling="b")],
        "hcom_allReduce_": [collective(1024, time) | {"algorithm": name} for name, time in (("ring", 20), ("hd", 15))],
    }
    others = {"Unreadable": [{"cycles": 9}], "MatMulV2": [product(2, 3), product(64, 30)]}
    findings = adopt(write_database(THEIRS, A3, entries, header, **tables, **others), A3)
    unknown = ("v9", "seen", "decomposer_options.deep", "match_algorithm", "mc2", "cache_policy", "floor", "trim")
    assert all(f" {word} (" in messages(findings, "unknown-key") for word in unknown)
    assert "Unreadable.csv" in messages(findings, "file")
    ours = mapping(A3)
    assert_entries_intact(entries, ours)
    assert ({key: ours[key] for key in header}, ours["reader"]) == (header, "84fec85")
    for kernel, written in tables.items():
        assert_intact(written, table(A3, kernel))
    for command in (("mapping", "--stack", A3), ("diff", write_database(Path("plain")), published(A3)), ("report",)):
        assert opledger(*command, "--json").status == 0
    # The tables that they do not bear on are still mended.
    assert [row[AVERAGE] for row in table(A3, "MatMulV2")] == ["30", "3"]
    assert Database(published(A3)).kernel("RmsNorm", "bf16[1,64]; bf16[64]", attrs={"Tiling": "a"}).latency_us == 3


def opaque(**keys):
    options = {"opaque_kernel": {"kernel_type": "RmsNorm", **keys}}
    return {"tensor_cast.mlapo_quant.default": {"composite": True, "decomposer": True, "decomposer_options": options}}


@pytest.mark.parametrize(
    ("entries", "header", "word"),
    [
        (opaque(query_mode="v9"), {}, "the query mode v9"),
        (opaque(tiling="a"), {}, "opaque_kernel.tiling"),
        ({"tensor_cast.rms_norm.default": {"kernel_type": "RmsNorm", "compute_subcategory": "tiled"}}, {}, "tiled"),
        ({}, {"tiling_policy": {"kernel_overrides": {"RmsNorm": {"match": "Tiling"}}}}, "tiling_policy"),
    ],
    ids=["inner mode", "inner key", "subcategory", "policy"],
)
def test_a_table_is_kept_as_written_wherever_something_unknown_names_it(entries, header, word):
    written = [norm(1, 3, Tiling="a") | {"Median Duration(us)": 2.5}, norm(1, 5, Tiling="b")]
    assert word in messages(adopt(write_database(THEIRS, A3, entries, header, RmsNorm=written), A3), "unknown-key")
    assert_intact(written, table(A3, "RmsNorm"))


def test_the_older_mappings_hold_nothing_unknown(shared_data):
    for path in (shared_data / "mappings").glob("*.yaml"):
        (write_database(THEIRS) / "op_mapping.yaml").write_bytes(path.read_bytes())
        assert "unknown-key" not in {each.check for each in verify(THEIRS / str(A3))}


def test_an_unknown_cell_is_not_left_to_run_as_a_formula():
    adopt(write_newer(THEIRS, V23, Compressor=[compressor(1, 128, 5, Note="=1+1")]), V23)
    assert table(V23, "Compressor")[0]["Note"] == "'=1+1"


def test_a_table_kept_as_written_is_replaced_whole_by_the_next_import():
    adopt(write_newer(THEIRS, V23, "Compressor"), V23)
    later = [compressor(1, 4096, 8, Calls="62")]
    adopt(write_newer(THEIRS, V23, Compressor=later), V23)
    assert_intact(later, table(V23, "Compressor"))


def test_measurements_join_an_adopted_database():
    adopt(write_newer(THEIRS, V23, "MatMulV2", "GroupedMatmul", "DynamicQuant", *COLLECTIVES), V23)
    measured = [
        timed(case("MatMulV2", "bf16[300,64]; bf16[32,64]"), 5),
        timed(case("DynamicQuant", "fp16[2,4,64]"), 9),
        timed(case("GroupedMatmul", "bf16[4,64]; bf16[2,64,32]"), 13),
        timed(Collective("all_reduce", "bf16", 1024, 16, 1).case, 17, ranks=tuple(range(16))),
        timed(Collective("all_to_all", "bf16", 1024, 2, 2).case, 11, ranks=(0, 1)),
    ]
    record(store_at(STORE), V23, *measured, grid=(48, 8, 2))
    findings = publish(store_at(STORE)).findings
    assert [row[AVERAGE] for row in table(V23, "MatMulV2")] == ["5", ""]
    ours, *theirs = table(V23, "GroupedMatmul")
    assert (ours[AVERAGE], "cannot tell which" in messages(findings, "unknown-key")) == ("13", True)
    assert_intact(TABLES[V23]["GroupedMatmul"], theirs)
    by_time = {row[AVERAGE]: row for row in table(V23, "DynamicQuant")}
    assert_intact(TABLES[V23]["DynamicQuant"], [by_time[time] for time in "468"])
    spelled = [by_time["9"][name] for name in ("Input Data Types", "Input Formats", "Output Formats")]
    assert (spelled, "one for the tensor" in messages(findings, "scale")) == (["DT_FLOAT16", "NCL", "NCL;ND"], True)
    reduced = [(row["dtype"], row["Duration(us)"]) for row in table(V23, "hcom_allReduce_")]
    assert reduced == [("DT_BF16", "17.00"), ("INT64", "22.0"), ("FP32", "21.0")]
    exchanged = [(row["input_split_sizes"], row["Duration(us)"]) for row in table(V23, "hcom_alltoallv_")]
    assert exchanged == [("[256,256]", "11.00"), ("[500, 12]", "15.0")]


def test_a_prompts_convolution_does_not_replace_an_adopted_decodes():
    adopt(write_newer(THEIRS, V27, "CausalConv1d"), V27)
    record(store_at(STORE), V27, timed(case("CausalConv1dPrefill", "bf16[16,96]; bf16[4,96]"), 99), grid=(48, 8, 2))
    publish(store_at(STORE))
    assert_intact(TABLES[V27]["CausalConv1d"], table(V27, "CausalConv1d"))


def test_the_user_can_publish_it_for_the_older_reader_which_has_it_mended():
    holed = line("8,64;;64", "DT_BF16;DT_UNDEFINED;DT_BF16", "8,64", "DT_BF16", 4)
    directory = write_newer(THEIRS, V23, "Compressor", *COLLECTIVES, RmsNorm=[holed])
    assert "hole" not in {each.check for each in verify(directory)}
    override(V23, "reader: 84fec85")
    adopt(directory, V23)
    assert mapping(V23)["reader"] == "84fec85"
    assert [row["Input Shapes"] for row in table(V23, "RmsNorm")] == ["8,64;64"]
    assert [row["Duration(us)"] for row in table(V23, "hcom_allReduce_")] == ["20.0"]
    assert [row["Duration(us)"] for row in table(V23, "hcom_alltoallv_")] == ["12.0"]
    assert_intact(TABLES[V23]["Compressor"], table(V23, "Compressor"))


@pytest.mark.parametrize("readers", [("04861ff", "84fec85"), ("84fec85", "04861ff")], ids="-then-".join)
def test_entries_that_equal_one_readers_rules_outlast_a_change_of_reader(readers):
    entries = {
        "tensor_cast.compressor.default": {
            "kernel_type": "Compressor",
            "query_mode": "v4_physical",
            "physical_projection": {"contract": "v4_requests_v2"},
        },
        "aten.where.self": {"kernel_type": "SelectV2", "query_mode": "elementwise"},
        "tensor_cast.hc_post.default": {"kernel_type": "HcPost", "tc_input_count": 4},
        "tensor_cast.apply_rope_inplace.default": {"kernel_type": "InplacePartialRotaryMul"},
    }
    override(V23, f"reader: {readers[0]}")
    import_database(store_at(STORE), V23, write_database(THEIRS, V23, entries, Compressor=TABLES[V23]["Compressor"]))
    override(V23, f"reader: {readers[1]}")
    publish(store_at(STORE))
    assert_entries_intact(entries, mapping(V23))
    assert_intact(TABLES[V23]["Compressor"], table(V23, "Compressor"))


def test_a_stack_of_the_older_reader_does_not_get_rows_that_it_would_mix_up():
    older = replace(V23, version="vllm0.22.0_torch2.10.0_cann9.0.1")
    record(store_at(STORE), older, timed(case("RmsNorm", "bf16[8,64]; bf16[64]"), 7), grid=(48, 8, 2))
    adopt(write_newer(THEIRS, V23, "hcom_allReduce_"), V23)
    assert [row["dtype"] for row in table(older, "hcom_allReduce_")] == ["DT_BF16"]
    assert_intact(TABLES[V23]["hcom_allReduce_"], table(V23, "hcom_allReduce_"))


def test_verify_holds_collectives_to_the_keys_that_their_entries_set():
    tables = {"hcom_alltoallv_": [collective(1024, 9)], "hcom_allReduce_": [collective(8, 9) | {"dtype": "DT_FP16"}]}
    errors = {each.check for each in verify(write_newer(THEIRS, V23, **tables)) if each.severity == "error"}
    assert errors == {"splits", "dtype-spelling"}


def test_the_other_commands_cope_and_claim_nothing(opledger):
    kernels = ("Compressor", "GroupedMatmul", *COLLECTIVES)
    directory = write_newer(THEIRS, V23, *kernels)
    adopt(directory, V23)
    unchecked = {Path(each.place).stem for each in verify(directory) if each.check == "unchecked"}
    assert unchecked == {"Compressor", "GroupedMatmul"}
    database = Database(published(V23))
    inputs = "bf16[{},64]; fp32[4,32]; int32[1]"
    assert database.kernel("Compressor", inputs.format(16)).latency_us == 9
    with pytest.raises(NotMeasured, match="does not interpolate without a model of the query mode v4_physical"):
        database.kernel("Compressor", inputs.format(8))
    assert database.collective("all_to_all", 1024, 2).latency_us == 12
    assert opledger("query", "Compressor", inputs.format(16), "--why").status == 0
    totals = opledger("diff", directory, published(V23), "--json").json["diffs"][0]
    assert (totals["compared"], totals["lost"]) == (sum(len(TABLES[V23][kernel]) for kernel in kernels), 0)
    assert opledger("report").status == 0
    assert opledger("plan", "--suite", directory, "--stack", V23).status == 0


def test_a_capture_of_w4a8_and_kimi_k3_is_published_in_the_profilers_spelling(opledger, tmp_path):
    def kernel(name, written):
        return Kernel(name, 50, cells={heading: cell for heading, cell in written.items() if heading != AVERAGE})

    new = {"GroupedMatmulSwigluQuantV2": TABLES[V23]["GroupedMatmulSwigluQuantV2"][0]}
    plain = ("MoeDistributeDispatchV2", "MoeDistributeCombineV2", "DequantSwigluQuant", "RecurrentKda", "ChunkKdaFwd")
    new |= dict.fromkeys(
        (*plain, "CausalConv1d", "ScatterPaKvCache", "DequantSituQuant"), TABLES[V27]["RecurrentKda"][0]
    )
    grouped = [experts(6656, 50), experts(128, 50, "DT_INT4")]
    kernels = [*(kernel(*pair) for pair in new.items()), *(kernel("GroupedMatmul", each) for each in grouped)]
    override(V27, "reader: 04861ff")
    result = opledger("import", Prof(tmp_path / "PROF_1", kernels).root, "--stack", V27, "--json")
    assert (result.json["cases"], opledger("publish").status) == ({"ok": len(kernels)}, 0)
    named = {entry.get("kernel_type") for entry in mapping(V27)["operator_mappings"].values()}
    for name, written in (*((name, [each]) for name, each in new.items()), ("GroupedMatmul", grouped)):
        assert name in named
        assert_intact(
            [{key: cell for key, cell in each.items() if key != AVERAGE} for each in written], table(V27, name)
        )
