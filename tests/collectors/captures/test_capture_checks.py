import json
import shutil

import pytest
from synthetic_capture import START_NS, Hcom, Kernel, Prof, edit, read_csv, write_csv

from opledger.collectors.captures.checks import check_capture
from opledger.core.errors import InputError


def failed(path, expect=None, **parameters):
    return {finding.check for finding in check_capture(path, expect, parameters) if finding.severity == "error"}


def messages(path, expect=None, **parameters):
    return "\n".join(f"{finding.place}: {finding.message}" for finding in check_capture(path, expect, parameters))


@pytest.fixture
def profile(tmp_path):
    def write(text):
        (tmp_path / "mine.yaml").write_text(text)
        return str(tmp_path / "mine.yaml")

    return write


@pytest.mark.parametrize("expect", [None, "operator", "communication", "communication-full"])
def test_a_sound_capture_has_no_findings(prof, expect):
    assert check_capture(prof.root.parent, expect) == []


def test_the_switches_of_kernel_mode_satisfy_its_profiles(prof):
    for kind in ("l2_cache", "soc_pmu", "hbm", "llc_read_write", "npu_mem", "npu_module_mem"):
        prof.table(kind).unlink()
    prof.sql("DROP TABLE HCCS; DROP TABLE NIC; DROP TABLE ROCE; DROP TABLE SIO; DROP TABLE HBM")
    assert check_capture(prof.root, "operator") == check_capture(prof.root, "communication", {"ranks": "2"}) == []


def drop_row(path, index):
    rows = read_csv(path)
    del rows[index]
    write_csv(path, rows)


def cut(path):
    path.write_bytes(path.read_bytes()[:-12])


# One fault each, and the checks that it must fail: those and no others.
UNSOUND = {
    "interrupted": (lambda prof: (prof.root / "device_0/end_info.0").unlink(), {"complete"}),
    "lost row": (lambda prof: drop_row(prof.summary, 2), {"op-statistic", "csv-database"}),
    "changed total": (lambda prof: edit(prof.table("op_statistic"), ",35,", ",36,"), {"op-statistic"}),
    "lost task": (lambda prof: prof.sql("DELETE FROM TASK WHERE taskId = 2"), {"csv-database"}),
    "truncated kernels": (lambda prof: cut(prof.summary), {"kernels"}),
    "truncated table": (lambda prof: cut(prof.table("task_time")), {"table"}),
    "truncated timeline": (lambda prof: cut(prof.timeline), {"timeline"}),
    "empty timeline": (lambda prof: prof.timeline.write_text("[]"), {"timeline"}),
    "damaged database": (lambda prof: prof.database.write_text("not SQLite " * 99), {"database"}),
    "logged error": (lambda prof: prof.log.write_text("[INFO] a\n[error] parse failed\n"), {"logs"}),
}
UNEXPECTED = {
    "table-missing": lambda prof: prof.table("soc_pmu").unlink(),
    "table-columns": lambda prof: edit(prof.summary, "Block Num", "Block Dim"),
    "table-rows": lambda prof: edit(prof.table("npu_module_mem"), "APP", "app"),
    "table-slices": lambda prof: prof.table("hbm").rename(prof.table("hbm_slice_1")),
    "non-negative": lambda prof: edit(prof.table("hbm"), "1,1,1,1", "1,1,1,-1"),
    "database-missing": lambda prof: prof.database.unlink(),
    "database-tables": lambda prof: prof.sql("DROP TABLE QOS"),
    "database-columns": lambda prof: prof.sql("DROP TABLE NPU_INFO; CREATE TABLE NPU_INFO (name, id)"),
    "timeline-missing": lambda prof: prof.timeline.rename(prof.output / "msprof_tx_20260716124548.json"),
    "timeline-events": lambda prof: edit(prof.timeline, '"cat": "HostToDevice"', '"cat": "other"'),
    "logs-missing": lambda prof: prof.log.unlink(),
}


@pytest.mark.parametrize(("damage", "checks"), UNSOUND.values(), ids=UNSOUND)
def test_an_unsound_capture_fails_without_a_profile(prof, damage, checks):
    damage(prof)
    assert failed(prof.root) == checks


@pytest.mark.parametrize(("check", "change"), UNEXPECTED.items(), ids=UNEXPECTED)
def test_a_sound_capture_fails_the_rule_that_it_breaks(prof, check, change):
    change(prof)
    assert failed(prof.root) == set()
    assert failed(prof.root, "communication-full") == {check}


def test_every_finding_is_reported_beside_a_broken_timeline(prof):
    cut(prof.timeline)
    for check in ("table-missing", "non-negative", "database-tables", "logs-missing"):
        UNEXPECTED[check](prof)
    expected = {"timeline", "table-missing", "non-negative", "database-tables", "logs-missing"}
    assert failed(prof.root, "communication-full") >= expected


WARNED = {
    "complete": lambda prof: (prof.root / "host/data/all_file.complete").unlink(),
    "counters": lambda prof: edit(prof.summary, ",0.25,0\n", ",0.25,29467\n"),
    "communication-statistic": lambda prof: edit(prof.table("communication_statistic"), ",1,50", ",2,50"),
    "exports": lambda prof: shutil.copy(prof.summary, prof.output / "op_summary_20200101000000.csv"),
}


@pytest.mark.parametrize(("check", "change"), WARNED.items(), ids=WARNED)
def test_a_doubt_is_reported_without_failing(prof, check, change):
    change(prof)
    (finding,) = check_capture(prof.root)
    assert finding.check == check
    assert finding.severity != "error"


def test_kernels_that_took_no_time_are_not_real(tmp_path):
    assert failed(Prof(tmp_path / "PROF_1", [Kernel(us=0)]).root) == {"kernels"}
    (finding,) = check_capture(Prof(tmp_path / "PROF_2", [Kernel(us=0), Kernel()]).root)
    assert (finding.check, finding.severity) == ("durations", "warning")


def test_a_capture_without_device_rows_fails_with_the_cause(tmp_path):
    assert "nothing ran on the device" in messages(Prof(tmp_path / "PROF_1", []).root)


def test_a_missing_kernel_table_is_named(prof):
    prof.summary.unlink()
    prof.database.unlink()
    assert "kernel_details.csv or database, though other files were exported" in messages(prof.root)


def test_an_unexported_capture_says_how_to_export_it(prof):
    shutil.rmtree(prof.output)
    prof.database.unlink()
    assert f"msprof --export=on --output={prof.root}" in messages(prof.root)


def test_a_torch_profiler_that_never_stopped_fails(prof):
    (prof.root.parent / "profiler_info_0.json").write_text(json.dumps({"start_info": {"freq": 100}}))
    assert failed(prof.root.parent) == {"complete"}


def test_an_empty_directory_fails_and_a_missing_one_is_wrong_usage(tmp_path):
    assert failed(tmp_path) == {"capture"}
    with pytest.raises(InputError, match="does not exist"):
        check_capture(tmp_path / "nowhere")


def test_level_zero_is_sound_but_not_an_operator_capture(tmp_path):
    prof = Prof(tmp_path / "PROF_1", [Kernel("N/A", shapes="N/A", name="add_kernel", core="N/A")])
    assert failed(prof.root) == set()
    assert failed(prof.root, "operator") == {"kernel-types", "kernel-shapes"}
    assert failed(prof.root, "communication") == {"kernel-collectives"}


def test_duplicate_rows_upset_no_cross_check(tmp_path):
    carrier = Kernel("hcom_allReduce_", name="AivKernel", core="COMMUNICATION")
    assert check_capture(Prof(tmp_path / "PROF_1", [Kernel(), Hcom(), carrier]).root) == []


def test_slices_satisfy_a_profile_together(prof):
    prof.slice()
    assert check_capture(prof.root, "communication-full") == []


def test_every_expected_rank_is_required(tmp_path):
    for rank in range(3):
        Prof(tmp_path / f"PROF_{rank}", [Hcom(rank_size=4)], START_NS + rank * 1000)
    assert "captures of 3 ranks, but should hold 4" in messages(tmp_path, "communication", ranks="4")
    assert failed(tmp_path / "PROF_0", "communication", ranks="4") == set()
    assert failed(tmp_path / "PROF_0", captures="4") == {"ranks"}


def test_the_rank_count_is_a_parameter(prof):
    assert failed(prof.root, "communication", ranks="8") == {"ranks"}
    assert failed(prof.root, "communication-full", ranks="8") == {"ranks", "database-values"}


def test_the_chip_chooses_its_tables(prof):
    prof.sql("DROP TABLE SIO")
    assert (
        failed(prof.root, "communication-full") == failed(prof.root, "communication", chip="a3") == {"database-tables"}
    )
    assert failed(prof.root, "communication-full", chip="A2") == set()


@pytest.mark.parametrize(
    ("rules", "checks"),
    [
        ("tables: {op_summary: {rows: [match: {Type: Add, Task Type: COMMUNICATION}]}}", {"table-rows"}),
        ("tables: {op_summary: {rows: [match: {Type: [Mul, a*D], Task Type: vector}]}}", set()),
        ("tables: {op_summary: {rows: [match: {Type: 'A.d'}]}}", {"table-rows"}),
        ("tables: {op_summary: {non_negative: [Task ID]}}", {"non-negative"}),
        ("kernels: {rows: [match: {kernel_type: Fill, input_shapes: '16,512'}]}", {"kernel-rows"}),
        ("kernels: {rows: [{match: {kernel_type: Add, input_shapes: '16,512;16,512'}, exact: true}]}", set()),
        ("timeline: {events: [match: {name: allReduce, cat: HostToDevice}]}", {"timeline-events"}),
        ("timeline: {events: [match: {name: allReduce, args.count: 1024}]}", set()),
        ("timeline: {events: [{match: {ts: '1784177144514943.513', ph: s}, exact: true}]}", set()),
        ("timeline: {events: [{match: {ts: '1784177144514943.513', name: aclnnFill}, exact: true}]}", set()),
        ("logs: {forbidden: exported}", {"logs"}),
        ("database: {values: [{table: TASK, column: taskId, equals: [0, 1]}]}", {"database-values"}),
        ("database: {values: [{table: TASK, column: taskId, equals: [0, 1], allow_extra: true}]}", set()),
        ("database: {values: [{table: TASK, column: taskId, equals: 1, where: {globalTaskId: 1}}]}", set()),
        ("database: {values: [{table: TASK, column: typo, equals: typo}]}", {"database-values"}),
        (
            "database: {values: [{table: TASK, column: streamId, equals: 2, where: {taskId: 9 OR 1}}]}",
            {"database-values"},
        ),
    ],
)
def test_a_users_rule_is_held_against_one_row_at_a_time(prof, profile, rules, checks):
    assert failed(prof.root, profile(rules)) == checks


def test_counters_can_be_required(tmp_path, profile):
    assert failed(Prof(tmp_path / "PROF_1", [Hcom()]).root, profile("kernels: {require: [counters]}")) == {
        "kernel-counters"
    }


def test_a_profile_extends_another_and_takes_parameters(prof, profile):
    mine = profile("extends: communication\nparameters: {op: {}}\nkernels: {rows: [match: {name: 'aclnn${op}'}]}")
    assert failed(prof.root, mine, op="Add") == set()
    assert failed(prof.root, mine, op="Mul", ranks="4") == {"kernel-rows", "ranks"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tables:\n  hbm:\n    colums: [a]", r"tables.hbm.colums: unknown key; did you mean columns\? .*line 3"),
        ("extends: mine.yaml", "leads back"),
        ("extends: operater", "did you mean operator"),
        ("ranks: ${size}", "size is not under `parameters`"),
        ("extends: communication\ntables: {hbm: {when: {chip: a4}}}", "not a choice"),
        ("tables: {hbm: {when: {chip: A3}}}", "chip is not under `parameters`"),
        ("kernels: {rows: [match: {kernel_typ: Add}]}", "did you mean kernel_type"),
        ("- a list", "key: value"),
    ],
)
def test_a_faulty_profile_is_refused_with_its_place(prof, profile, text, message):
    with pytest.raises(InputError, match=message):
        check_capture(prof.root, profile(text))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"rank": "2"}, "did you mean ranks"), ({"chip": "A9"}, "choose from"), ({"ranks": "two"}, "integer")],
)
def test_a_wrong_parameter_is_refused(prof, parameters, message):
    with pytest.raises(InputError, match=message):
        check_capture(prof.root, "communication", parameters)


def test_the_capture_is_never_modified(prof, importer):
    def state():
        stats = {path: path.stat() for path in prof.root.rglob("*")}
        return {path: (stat.st_mode, stat.st_mtime_ns, stat.st_size) for path, stat in stats.items()}

    prof.sql("PRAGMA journal_mode = WAL")
    before = state()
    assert check_capture(prof.root, "communication-full") == []
    assert importer(prof.database).kernels == 5
    assert state() == before
