import json
from pathlib import Path

import pandas as pd
import pytest
import yaml
from made_up import A3, A3_CALIBRATED, CPU, case, record, rows, timed
from their_database import AVERAGE, PROFILED, attention, collective, norm, product, write_database

from opledger.storage.location import store_at

THEIRS, STORE = Path("theirs"), Path("opledger-store")


@pytest.fixture
def adopt(opledger):
    """Writes a database, imports it and publishes. Returns what the import printed."""

    def run(stack=A3, **content):
        result = opledger("import", write_database(THEIRS, stack, **content), "--stack", stack, "--json")
        assert (result.status, opledger("publish").status) == (0, 0)
        return result.json

    return run


def mapping(stack=A3):
    return yaml.safe_load((STORE / "database" / str(stack) / "op_mapping.yaml").read_text())


def table(kernel, *headings, stack=A3):
    folder = mapping(stack)["communication_data_ref"] if kernel.startswith("hcom_") else "."
    path = STORE / "database" / str(stack) / folder / f"{kernel}.csv"
    return [tuple(row[heading] for heading in headings) for row in rows(path)] if path.exists() else []


def ledger():
    return pd.read_parquet(STORE / "measurements")


def checks(result):
    return {finding["check"] for finding in result["findings"]}


def test_each_time_returns_in_the_column_that_it_came_from(adopt):
    counters = {"MicroBench aicore_time(us)": 4.5, "Profiling Average aicore_time(us)": 6.25}
    tables = {"MatMulV2": [product(100, 5.123456), product(200, 7, 9, **counters), product(300, 0, 11)]}
    assert adopt(**tables)["rows"] == 3
    assert table("MatMulV2", AVERAGE, PROFILED, *counters, "Accelerator Core") == [
        ("", "11", "", "", "MIX_AIC"),
        ("7", "9", "4.5", "6.25", "MIX_AIC"),
        ("5.123456", "", "", "", "MIX_AIC"),
    ]
    assert sorted(zip(ledger().source, ledger().mean_us, strict=True)) == [
        ("database", 5.123456),
        ("database", 7),
        ("profile", 9),
        ("profile", 11),
    ]


def test_runtime_columns_are_kept(adopt):
    cells = {
        "Runtime actual_seq_lengths_kv_values": "100,300",
        "Runtime operator_input_shapes_raw": "2,4,16;8,128,32",
        "Runtime sparse_mode": "3",
        "Runtime num_key_value_heads": "2",
    }
    assert "attention" not in checks(adopt(FusedInferAttentionScore=[attention(200, 8, **cells)]))
    assert table("FusedInferAttentionScore", "Runtime avg_seq_len", *cells) == [("200", *cells.values())]


def test_attention_rows_that_a_measurement_would_silence_are_warned_of(adopt):
    assert "attention" in checks(adopt(FusedInferAttentionScore=[attention(200, 8)]))


def test_rows_that_answer_nothing_stay_in_the_ledger_with_their_reason(adopt):
    result = adopt(RmsNorm=[norm(100, 5), norm(200), norm(300, 6, **{"Input Shapes": "N/A"})])
    assert result["cases"] == {"ok": 1, "unpublishable": 2}
    assert [reason.partition(":")[0] for reason in ledger().sort_values("place").reason] == [
        "",
        "no duration",
        "no shape",
    ]
    assert table("RmsNorm", AVERAGE) == [("5",)]


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ({"MatMulV2": [product(100, 5), product(100, 6)]}, ("5", "")),
        ({"MatMulV2": [product(100, 0, 5), product(100, 6)]}, ("6", "5")),
        ({"MatMulV2": [product(100, 5)], "MatMulV3": [product(100, 6)]}, ("5", "")),
        ({"MatMulV2": [product(100, 0, 5)], "MatMulV3": [product(100, 6)]}, ("", "5")),
        (
            {
                "MatMulV2": [product(100, 6), product(100, 0, 5)],
                "header": {"latency_policy": {"kernel_overrides": {"MatMulV2": {"prefer_profiling_rows": True}}}},
            },
            ("", "5"),
        ),
    ],
    ids=["earlier row", "preferred column", "earlier file", "earlier file before column", "policy"],
)
def test_of_duplicates_the_simulators_choice_is_published(adopt, content, answer):
    assert "duplicate" in checks(adopt(**content))
    published = rows(STORE / "database" / str(A3) / "MatMulV2.csv")
    assert [(row[AVERAGE], row.get(PROFILED, "")) for row in published] == [answer]
    assert table("MatMulV3") == []


def test_a_fault_that_verify_names_is_mended(adopt, opledger):
    assert "row-order" in checks(adopt(MatMulV2=[product(2, 3), product(64, 30)]))
    assert table("MatMulV2", AVERAGE) == [("30",), ("3",)]
    assert (opledger("verify", THEIRS).status, opledger("verify", STORE).status) == (1, 0)


def test_collectives_keep_their_times_without_a_second_overhead(adopt):
    adopt(A3_CALIBRATED, hcom_allReduce_=[collective(1024, 27.7), collective(1024, 99), collective(4096, 31.255)])
    assert table("hcom_allReduce_", "Duration(us)", stack=A3_CALIBRATED) == [("27.7",), ("31.255",)]


def test_collectives_without_tiers_go_on_answering_every_tier_that_fits(adopt):
    result = adopt(hcom_allReduce_=[{"message_bytes": 1023, "num_devices": 16, "Duration(us)": 20}])
    assert (result["rows"], "tier" in checks(result)) == (1, True)
    assert table("hcom_allReduce_", "message_bytes", "topology_tier") == [("1023", "0"), ("1023", "1")]


def test_hand_written_entries_and_policies_are_kept_and_gaps_are_filled(adopt):
    own = {"kernel_type": "TopKV2", "tc_input_count": 1, "notes": "seen in a profile"}
    policy = {"kernel_overrides": {"RmsNorm": {"max_interpolation_dim": 1}}}
    result = adopt(
        A3_CALIBRATED, entries={"aten.topk.default": own}, header={"interpolation_policy": policy}, RmsNorm=[norm(4, 5)]
    )
    published = mapping(A3_CALIBRATED)
    assert published["operator_mappings"]["aten.topk.default"] == own | {"origin": "adopted"}
    assert (published["interpolation_policy"], published["latency_policy"]) == (policy, {})
    assert published["operator_mappings"]["tensor_cast.swiglu.default"]["origin"] == "inherited"
    assert any("tensor_cast.swiglu.default" in each["message"] for each in result["findings"])


def test_an_entry_like_ours_keeps_its_notes_and_still_follows_evidence(adopt, opledger):
    adopt(entries={"tensor_cast.rms_norm.default": {"kernel_type": "RmsNorm", "notes": "why"}}, RmsNorm=[norm(4, 5)])
    record(store_at(STORE), A3, timed(case("RmsNorm", "bf16[8,64]; bf16[64]"), 7, launched_kernels=("RmsNormV2",)))
    entry = opledger("mapping", "--stack", A3, "--json").json["operator_mappings"]["tensor_cast.rms_norm.default"]
    assert (entry["kernel_type"], entry["notes"], entry["origin"]) == ("RmsNormV2", "why", "observed")


def test_an_entry_that_breaks_the_contract_gives_way_to_ours(adopt):
    op = "tensor_cast.matmul_all_reduce.default"
    assert "mapping-contract" in checks(adopt(entries={op: {"kernel_type": "MatMulV2"}}, RmsNorm=[norm(4, 5)]))
    assert mapping()["operator_mappings"][op]["composite"]


def test_overrides_outrank_adopted_entries(adopt):
    rules = store_at(STORE).rules(A3)
    rules.mkdir(parents=True)
    (rules / "overrides.yaml").write_text("operator_mappings: {aten.topk.default: {kernel_type: Mine}}")
    adopt(entries={"aten.topk.default": {"kernel_type": "Theirs"}}, RmsNorm=[norm(4, 5)])
    assert mapping()["operator_mappings"]["aten.topk.default"]["kernel_type"] == "Mine"


def test_a_database_counts_once_by_whichever_path(adopt, opledger):
    run_id = adopt(RmsNorm=[norm(4, 5)])["run_id"]
    for path in (THEIRS, THEIRS / str(A3), THEIRS / str(A3) / "op_mapping.yaml"):
        assert "already imported" in opledger("import", path, "--stack", A3).out
    assert len(ledger()) == 1
    assert json.loads((STORE / "runs" / run_id / "manifest.json").read_text())["state"] == "finished"


def test_an_edited_database_replaces_its_earlier_self_and_keeps_its_date(adopt):
    header = {"collection_date": "2026-03-15"}
    adopt(header=header, entries={"aten.topk.default": {"kernel_type": "TopKV2"}}, RmsNorm=[norm(4, 5)])
    adopt(header=header, entries={"aten.topk.default": {"zero_cost": True}}, RmsNorm=[norm(100, 9), norm(4, 6)])
    assert table("RmsNorm", AVERAGE) == [("9",), ("6",)]
    assert mapping()["operator_mappings"]["aten.topk.default"] == {"zero_cost": True, "origin": "inherited"}
    assert mapping()["collection_date"] == "2026-03-15"


def test_our_own_database_moves_to_another_store_unchanged(opledger):
    record(store_at("first"), CPU, timed(case("RmsNorm", "bf16[8,64]; bf16[64]"), 7.25), grid=(4, 2))
    opledger("publish", "--store", "first")
    assert "published from this store" in opledger("import", "first/database", "--stack", CPU, "--store", "first").err
    assert opledger("import", "first/database", "--stack", CPU, "--json").json["cases"] == {"ok": 1}
    opledger("publish")
    assert (table("RmsNorm", AVERAGE, stack=CPU), mapping(CPU)["grid_shape"]) == ([("7.25",)], [4, 2])
    assert {entry["origin"] for entry in mapping(CPU)["operator_mappings"].values()} == {"inherited"}


@pytest.mark.parametrize(
    ("name", "text"),
    [("Add.csv", ""), ("notes.csv", "who,when\n"), ("hcom_allGather_.csv", f"Input Shapes,{AVERAGE}\n,5\n")],
)
def test_a_file_that_answers_nothing_is_skipped_with_a_warning(adopt, name, text):
    (write_database(THEIRS) / name).write_text(text)
    result = adopt(RmsNorm=[norm(4, 5)])
    assert (result["tables"], [each["check"] for each in result["findings"]].count("file")) == (1, 1)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("Other.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        ("Add.csv", f"Input Shapes;Input Data Types;{AVERAGE}\n4;FLOAT;5\n", "separated by commas"),
        ("op_mapping.yaml", "device: ATLAS_800_A2_376T_64G\noperator_mappings: {}", "times of ATLAS_800_A2_376T_64G"),
        ("op_mapping.yaml", "operator_mappings: [Add]", "op_mapping.yaml, line 1"),
    ],
)
def test_a_database_that_cannot_be_taken_whole_leaves_nothing(opledger, name, text, cause):
    directory = write_database(THEIRS, RmsNorm=[norm(4, 5)])
    (directory / name).write_text(text)
    result = opledger("import", directory, "--stack", A3)
    assert (result.status, cause in result.err) == (2, True)
    assert not any((STORE / part).exists() for part in ("measurements", "rules", "runs"))


def test_a_mapping_without_tables_is_adopted_too(opledger):
    directory = write_database(THEIRS, entries={"aten.topk.default": {"kernel_type": "TopKV2"}})
    assert "only a mapping" in opledger("import", directory, "--stack", A3).out
    entries = opledger("mapping", "--stack", A3, "--json").json["operator_mappings"]
    assert entries["aten.topk.default"] == {"kernel_type": "TopKV2", "origin": "adopted"}


def test_upstreams_mappings_are_adopted_entry_for_entry(opledger, shared_data):
    theirs = yaml.safe_load((shared_data / f"mappings/{A3_CALIBRATED.version}.yaml").read_text())
    directory = write_database(THEIRS, A3_CALIBRATED, RmsNorm=[norm(4, 5)])
    (directory / "op_mapping.yaml").write_text(yaml.safe_dump(theirs))
    assert (opledger("import", directory, "--stack", A3_CALIBRATED).status, opledger("publish").status) == (0, 0)
    ours = mapping(A3_CALIBRATED)
    for op, entry in theirs["operator_mappings"].items():
        assert {key: value for key, value in ours["operator_mappings"][op].items() if key != "origin"} == entry
    assert all(ours[key] == theirs[key] for key in theirs if key.endswith("_policy"))


def test_the_database_imported_last_wins_even_if_it_was_here_before_or_is_dated_earlier(adopt):
    for date, microseconds in (("2026-03-15", 50), ("2026-06-01", 5000), ("2026-03-15", 50)):
        adopt(header={"collection_date": date}, RmsNorm=[norm(4, microseconds)])
        assert table("RmsNorm", AVERAGE) == [(str(microseconds),)]


def test_another_vllm_version_than_the_stacks_is_a_warning(adopt):
    findings = adopt(header={"version": "0.18.0"}, RmsNorm=[norm(4, 5)])["findings"]
    assert any("made with vLLM 0.18.0" in finding["message"] for finding in findings)
