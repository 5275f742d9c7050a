"""Every source passes one gate. A row that fails is held back with its reason, and the others go on."""

import json
import time

import pandas as pd
import pytest
from made_up import A3, case, record, rows, timed
from synthetic_capture import START_NS, Hcom, Kernel, Prof, read_csv, write_csv
from their_database import AVERAGE, PROFILED, attention, collective, norm, product, row, write_database

from opledger.storage.location import store_at

TENSORS = ["Input Shapes", "Input Data Types", "Input Formats", "Output Shapes", "Output Data Types", "Output Formats"]
SOUND = norm(8, 3)
TWO_RANKS = {"group_0": [0, 1]}


def as_capture(root, **tables):
    lines = [
        [kernel, *(each[name] for name in TENSORS), each[AVERAGE]] for kernel, own in tables.items() for each in own
    ]
    return write_csv(root / "kernel_details.csv", [["Type", *TENSORS, "Duration(us)"], *lines])


def published(tmp_path):
    """The time of each row, by table."""
    tables = {path.stem: rows(path) for path in (tmp_path / "opledger-store/database").glob("*/*/*/*.csv")}
    columns = (AVERAGE, "Duration(us)", PROFILED)
    return {name: [float(next(filter(None, map(each.get, columns)))) for each in own] for name, own in tables.items()}


def reasons(tmp_path):
    ledger = pd.read_parquet(tmp_path / "opledger-store/measurements")
    return ledger.reason[ledger.status != "ok"].tolist()


def gelu(shape, microseconds=30, **cells):
    return row("bf16[1]", "bf16[1]", microseconds) | {"Input Shapes": shape, "Output Shapes": shape} | cells


FAULTS = {
    "arithmetic": ("MatMulV2", row("bf16[128,512]; bf16[256,512]", "bf16[128,256]", 0.0125), "TOP/s"),
    "memory": ("Add", row("bf16[65536,8192]; bf16[65536,8192]", "bf16[65536,8192]", 900), "GB/s"),
    "cache": ("Add", row("bf16[4096,4096]; bf16[4096,4096]", "bf16[4096,4096]", 0.05), "GB/s"),
    "unknown kernel": ("Custom", row("bf16[4096,4096]", "bf16[4096,4096]", 0.05), "GB/s"),
    "too long": ("Custom", norm(4, 1e308), "an hour"),
    "too short": ("Custom", norm(4, 1e-6), "is not between"),
    "regrouped": ("Gelu", gelu("4,096,512"), "saved it as 4,096,512"),
    "regrouped output": ("Gelu", gelu("5,120,512", **{"Input Shapes": '"5120,512"'}), "saved it as 5,120,512"),
    "ungrouped output": ("Gelu", gelu("5120512", **{"Input Shapes": '"5120,512"'}), "saved it as 5120512"),
    "huge": ("Custom", gelu("999999999999,999999999999"), "no device holds"),
    "dtype": ("Custom", gelu("4,64", **{"Input Data Types": "1769422848"}), "not the name of a dtype"),
    "format": ("Custom", gelu("4,64", **{"Output Formats": "-1"}), "not the name of a format"),
    "lengths": ("FusedInferAttentionScore", attention("", 40), "sequence lengths"),
    "transposed": ("MatMulV2", row("bf16[64,16]; bf16[64,32]", "bf16[16,32]", 9), "transposed"),
}


@pytest.mark.parametrize("write", [write_database, as_capture])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_row_is_held_back_and_the_sound_one_is_published(opledger, tmp_path, write, fault):
    kernel, faulty, words = FAULTS[fault]
    result = opledger(
        "import", write(tmp_path / "in", **{kernel: [faulty], "RmsNorm": [SOUND]}), "--stack", A3, "--json"
    )
    assert (result.json["cases"], result.json["published"]) == ({"ok": 1, "unpublishable": 1}, 1)
    assert words in "".join(result.json["unpublishable"]) and words in "".join(reasons(tmp_path))
    assert (opledger("publish").status, published(tmp_path)) == (0, {"RmsNorm": [3]})


def test_a_shape_that_may_be_a_number_is_doubted_only_in_a_table_that_has_a_sure_one(opledger, tmp_path):
    tables = {"Gelu": [gelu("4,096,512"), gelu("5,120,512"), gelu("128,512", 7)], "Silu": [gelu("5,120,512", 9)]}
    opledger("import", write_database(tmp_path / "in", **tables), "--stack", A3)
    assert (opledger("publish").status, published(tmp_path)) == (0, {"Gelu": [7], "Silu": [9]})


def test_a_collective_cannot_beat_the_link_and_a_configuration_can_give_the_peak(opledger, tmp_path):
    database = write_database(tmp_path / "in", hcom_allReduce_=[collective(2**30, 1000), collective(1024, 9)])
    assert "GB/s of bus bandwidth" in opledger("import", database, "--stack", A3, "--store", "first").out
    (tmp_path / "c.yaml").write_text("clusters: {a: {peak: {tera_ops: 800, memory_gb_s: 2000, link_gb_s: 5000}}}")
    assert opledger("import", database, "--stack", A3, "--config", "c.yaml", "--json").json["cases"] == {"ok": 2}


@pytest.mark.parametrize("write", [write_database, as_capture])
def test_a_table_that_ends_inside_its_last_duration_loses_that_row_alone(opledger, tmp_path, write):
    last = {name: cell for name, cell in norm(16, 125.5).items() if name != PROFILED}
    path = write(tmp_path / "in", RmsNorm=[{name: SOUND[name] for name in last}, last])
    table = path if path.is_file() else path / "RmsNorm.csv"
    table.write_bytes(table.read_bytes().rstrip()[:-3])
    assert "truncated" in opledger("import", path, "--stack", A3).out
    assert (opledger("publish").status, published(tmp_path)) == (0, {"RmsNorm": [3]})


@pytest.mark.parametrize("duration", ["-1", "nan", "inf", "1e19", "N/A"])
def test_one_impossible_duration_costs_a_capture_that_call_alone(opledger, tmp_path, duration):
    capture = as_capture(tmp_path, RmsNorm=[SOUND, norm(8, duration), SOUND])
    assert "1 kernels have a duration that is missing" in opledger("import", capture, "--stack", A3).out
    assert (opledger("publish").status, published(tmp_path)) == (0, {"RmsNorm": [3]})


def test_an_absurd_time_that_an_earlier_release_recorded_gives_way_to_the_one_before(opledger, tmp_path):
    store, add = store_at(tmp_path / "opledger-store"), case("Add", "bf16[1,64]; bf16[1,64]")
    for microseconds in (5, 1e150):
        record(store, A3, timed(add, microseconds))
    assert (opledger("publish").status, published(tmp_path)) == (0, {"Add": [5]})


def job(root, kernel, *ranks, apart_ns=0):
    for rank, times in enumerate(ranks):
        calls = [Hcom(us=us) if kernel == "hcom_allReduce_" else Kernel(kernel, us) for us in times]
        Prof(root / f"PROF_{rank}", calls, START_NS + rank * (apart_ns + 5000), TWO_RANKS)
    return root


@pytest.mark.parametrize("kernel", ["hcom_allReduce_", "DispatchFFNCombine", "MatmulAllReduce"])
def test_waiting_is_not_published_as_work_and_the_ledger_keeps_the_raw_mean(opledger, tmp_path, kernel):
    # Each rank is the early one in most of its calls, so no rank's own median is the work.
    opledger("import", job(tmp_path / "in", kernel, [900, 900, 30], [30, 30, 800], [700, 30, 700]), "--stack", A3)
    ledger = pd.read_parquet(tmp_path / "opledger-store/measurements")
    assert (ledger.sample_count * ledger.mean_us).tolist() == pytest.approx([1830, 860, 1430])
    assert (opledger("publish").status, published(tmp_path)) == (0, {kernel: [30]})


def test_one_rank_that_mostly_waited_is_held_back_and_another_job_does_not_help_it(opledger, tmp_path):
    result = opledger(
        "import", job(tmp_path / "in", "hcom_allReduce_", [30, 900, 900], [40] * 3, apart_ns=10**10), "--stack", A3
    )
    assert "warning [waiting]" in result.out
    assert (opledger("publish").status, published(tmp_path)) == (0, {"hcom_allReduce_": [40]})


def test_a_mean_that_one_stalled_call_has_raised_gives_way_to_the_median(opledger, tmp_path):
    opledger("import", job(tmp_path / "in", "Add", [10, 10, 5000]), "--stack", A3)
    theirs = write_database(tmp_path, RmsNorm=[norm(8, 0, 600, **{"Profiling Median Duration(us)": 30})])
    assert "warning [statistic]" in opledger("import", theirs, "--stack", A3).out
    assert (opledger("publish").status, published(tmp_path)) == (0, {"Add": [10], "RmsNorm": [30]})


@pytest.mark.parametrize(
    ("chip", "refused"), [("Ascend910B", False), ("Ascend910_9382", False), ("Ascend910B3", True), ("Ascend310P", True)]
)
def test_a_capture_of_another_chip_is_refused(opledger, prof, chip, refused):
    prof.sql(f"INSERT INTO NPU_INFO (id, name) VALUES (0, '{chip}')")
    result = opledger("import", prof.root, "--stack", A3)
    assert (result.status, chip in result.err and A3.device in result.err) == (2 * refused, refused)


def test_a_world_size_below_the_ranks_that_a_capture_shows_is_refused(opledger, tmp_path):
    result = opledger("import", Prof(tmp_path / "PROF_1", [Hcom(rank_size=8)]).root, "--stack", A3, "--world-size", 2)
    assert (result.status, "--world-size is 2" in result.err, "at least 8 ranks" in result.err) == (2, True, True)


def test_a_capture_from_the_future_is_filed_as_todays_and_so_can_be_replaced(opledger, tmp_path):
    ahead = Prof(tmp_path / "PROF_1", [Kernel(us=99)], time.time_ns() + 10**16).root
    assert "in the future" in opledger("import", ahead, "--stack", A3).out
    opledger("import", Prof(tmp_path / "PROF_2", [Kernel(us=10)], time.time_ns()).root, "--stack", A3)
    assert (opledger("publish").status, published(tmp_path)) == (0, {"Add": [10]})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cann_version: 8.50", "CANN 8.50, but is filed under a stack that names 8.5"),
        ("collection_date: 2999-01-01", "is dated 2999-01-01, in the future"),
        ("collection_date: 03/04/2026", "03/04/2026, is not like"),
        ("collection_date: 2026/3/4", ""),
    ],
)
def test_what_a_database_says_of_itself_is_read_as_written(opledger, tmp_path, line, words):
    mapping = write_database(tmp_path, RmsNorm=[SOUND]) / "op_mapping.yaml"
    mapping.write_text(f"{line}\n{mapping.read_text()}")
    findings = opledger("import", mapping, "--stack", A3, "--json").json["findings"]
    said = [each["message"] for each in findings if each["check"] in ("stack", "date")]
    assert (len(said), words in "".join(said)) == (bool(words), True)


@pytest.mark.parametrize("saved", ["{:.15g}", "{:.5E}", "{:.2E}"])
def test_a_capture_counts_once_after_a_spreadsheet_has_rounded_its_timestamps(opledger, prof, tmp_path, saved):
    header, *lines = read_csv(prof.summary)
    at = header.index("Task Start Time(us)")
    copy = [[*line[:at], saved.format(float(line[at])), *line[at + 1 :]] for line in lines]
    opledger("import", prof.root, "--stack", A3)
    again = opledger("import", write_csv(tmp_path / "op_summary.csv", [header, *copy]), "--stack", A3, "--json").json
    assert (again["run_id"], len(again["already_imported"])) == (None, 1)


def test_a_database_counts_once_after_a_spreadsheet_has_saved_it(opledger, tmp_path):
    table = write_database(tmp_path, MatMulV2=[product(8, "20.000")]) / "MatMulV2.csv"
    opledger("import", table.parent, "--stack", A3)
    table.write_text("\ufeff" + table.read_text().replace("20.000", "20") + ",,,,,,,,,\n")
    assert "already imported" in opledger("import", table.parent, "--stack", A3).out


def test_an_import_counts_what_will_be_published(opledger, tmp_path):
    record(store_at(tmp_path / "opledger-store"), A3, timed(case("MatMulV2", "bf16[8,64]; bf16[32,64]"), 5))
    database = write_database(tmp_path, MatMulV2=[product(8, 20), product(16, 21), product(16, 22)])
    result = opledger("import", database, "--stack", A3, "--json").json
    manifest = json.loads((tmp_path / "opledger-store/runs" / result["run_id"] / "manifest.json").read_text())
    assert (result["cases"], result["published"], manifest["published"]) == ({"ok": 3}, 1, 1)
    assert (opledger("publish").status, published(tmp_path)) == (0, {"MatMulV2": [21, 5]})


def test_a_capture_that_is_imported_again_with_a_higher_peak_adds_what_was_held_back(opledger, tmp_path):
    capture = as_capture(tmp_path, MatMulV2=[FAULTS["arithmetic"][1]], RmsNorm=[SOUND])
    (tmp_path / "c.yaml").write_text("clusters: {a: {peak: {tera_ops: 9000, memory_gb_s: 9000}}}")
    for options in ((), ("--config", "c.yaml")):
        assert opledger("import", capture, "--stack", A3, *options, "--json").json["published"] == 1
    assert (opledger("publish").status, published(tmp_path)) == (0, {"RmsNorm": [3], "MatMulV2": [0.0125]})


def test_the_gate_holds_back_no_row_of_the_recorded_captures(importer, recorded_captures):
    for capture in sorted(recorded_captures.iterdir()):
        held = [reason for reason in importer(capture).unpublishable if reason.startswith(("implausible", "malformed"))]
        assert held == [], capture.name
