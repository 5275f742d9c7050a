import shutil

import pytest
from synthetic_capture import HEADER, START_NS, Hcom, Kernel, Prof, edit, read_csv, write_csv

from opledger.collectors.captures import sheets
from opledger.collectors.captures.database import _compute_query, open_database
from opledger.collectors.captures.kernels import COUNTERS, read_kernels
from opledger.collectors.captures.layout import find_captures
from opledger.core.errors import InputError


def kernels(path):
    (capture,) = find_captures(path)
    return read_kernels(capture)


def test_a_row_is_read_with_exact_nanoseconds_and_without_quotes(prof):
    rows = kernels(prof.root).to_pylist()
    assert [row["start_ns"] for row in rows] == [START_NS + index * 1_000_001 for index in range(5)]
    expected = {"kernel_type": "Add", "input_shapes": "16,512;16,512", "task_id": 1, "duration_us": 10.0}
    assert rows[1].items() >= {**expected, "aiv_time(us)": 5.0}.items()
    assert rows[4].items() >= {"input_shapes": "", "stream_id": None, "aiv_time(us)": None}.items()


def test_counters_are_in_the_order_of_the_simulators_database():
    assert len(COUNTERS) == 25
    assert COUNTERS[:4] == ("aicore_time(us)", "aic_total_cycles", "aic_mac_time(us)", "aic_mac_ratio")


def test_the_database_gives_the_same_table_as_the_csv(prof):
    assert kernels(prof.database).equals(kernels(prof.summary).drop_columns("cube_utilization(%)"))


def test_replays_of_a_graph_in_the_database_count_once_each(tmp_path):
    prof = Prof(tmp_path / "PROF_1", [Kernel()])
    for table in ("TASK", "COMPUTE_TASK_INFO", "TASK_PMU_INFO"):
        prof.sql(f"INSERT INTO {table} SELECT * FROM {table}")
    assert kernels(prof.database)["aiv_time(us)"].to_pylist() == [5.0, 5.0]


@pytest.mark.parametrize("counters", [False, True])
def test_a_database_of_four_times_the_kernels_takes_about_four_times_the_work(tmp_path, counters):
    def instructions(count):
        path, hundreds = Prof(tmp_path / f"PROF_{count}", [Kernel()] * count).database, []
        with open_database(path) as database:
            query = _compute_query(database, counters)
            database.connection.set_progress_handler(lambda: hundreds.append(1), 100)
            assert len(database.rows(query)) == count
        return len(hundreds)

    assert instructions(400) < 5 * instructions(100)


def test_an_old_database_schema_is_read(prof):
    prof.sql("ALTER TABLE COMPUTE_TASK_INFO DROP opState; ALTER TABLE COMMUNICATION_OP DROP deviceId")
    assert kernels(prof.database)["duration_us"].to_pylist() == [2.5, 10, 14, 11, 50]


def torch_header(text):
    for old, new in (("Op Name", "Name"), ("OP Type", "Type"), ("Task Type", "Accelerator Core"), ("Num", "Dim")):
        text = text.replace(old, new)
    return text.replace("Task Start", "Start").replace("Task Duration", "Duration").replace("Task Wait", "Wait")


SAVED = {
    "kernel_details header": torch_header,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte order mark": lambda text: "\ufeff" + text,
    "title": lambda text: "Kernels of run 7\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n" + "," * (len(HEADER) - 1) + "\n"),
    "upper-case header": lambda text: text.replace(",".join(HEADER), ",".join(HEADER).upper()),
    "lines of spaces": lambda text: text.replace("\n", "\n  \n"),
    "lower-case formats": lambda text: text.replace("ND;ND", "nd;nd"),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "NA": lambda text: text.replace("N/A", "NA"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_table_saved_another_way_reads_the_same(prof, save):
    expected = kernels(prof.root)
    prof.summary.write_bytes(save(prof.summary.read_text()).encode())
    assert kernels(prof.root).equals(expected)


def test_separator_and_column_order_do_not_matter(prof):
    expected = kernels(prof.root)
    lines = (";".join('"' + cell.replace('"', '""') + '"' for cell in row[::-1]) for row in read_csv(prof.summary))
    prof.summary.write_text("\n".join(lines) + "\n")
    assert kernels(prof.root).select(expected.column_names).equals(expected)


def test_a_table_of_names_and_durations_alone_is_read(tmp_path):
    path = write_csv(tmp_path / "OpBasicInfo.csv", [["Op Name", "Task Duration(us)"], ["add_custom", "3.5"]])
    (row,) = kernels(path).to_pylist()
    assert (row["name"], row["duration_us"], row["start_ns"]) == ("add_custom", 3.5, None)


@pytest.mark.parametrize("first", ["op_summary_slice_0_20260716124548.csv", "op_summary_20260716124548.csv"])
def test_slices_are_one_table_whichever_is_named(prof, first):
    expected = kernels(prof.root)
    slices = prof.slice(first)
    assert kernels(prof.root).equals(expected)
    assert kernels(slices[1]).equals(expected)


def test_a_missing_slice_is_refused(prof):
    prof.slice()[1].unlink()
    with pytest.raises(InputError, match="slice 1 is missing"):
        kernels(prof.root)


def test_only_the_newest_export_is_read(prof):
    newer = shutil.copy(prof.summary, prof.output / "op_summary_20270101000000.csv")
    edit(newer, ",2.5,", ",3.5,")
    assert kernels(prof.root)["duration_us"].to_pylist() == [3.5, 10, 14, 11, 50]


def test_the_kernels_that_carry_out_a_collective_are_duplicates(tmp_path):
    carriers = [Kernel("hcom_allReduce_", name=name) for name in ("AivKernel", "allreduceAicpuKernel")]
    table = kernels(Prof(tmp_path / "PROF_1", [Hcom(), *carriers, Kernel()]).root)
    assert table["duplicate"].to_pylist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("counter", "value"),
    [
        ("cube_utilization(%)", "29467"),
        ("aiv_time(us)", "115000000"),
        ("aiv_vec_ratio", "-0.1"),
        ("aiv_vec_ratio", "nan"),
        ("aiv_vec_ratio", "#REF!"),
    ],
)
def test_an_impossible_counter_is_blanked_and_its_duration_stays(tmp_path, counter, value):
    table = kernels(Prof(tmp_path / "PROF_1", [Kernel(us=218, cells={counter: value}), Kernel()]).root)
    assert table[counter].is_null().to_pylist() == [True, False]
    assert table["duration_us"].to_pylist() == [218, 10]


@pytest.mark.parametrize("duration", ["fast", "N/A", "", "-3", "nan", "inf", "1,5", "1.8e16"])
def test_a_bad_duration_is_refused_with_its_line_instead_of_becoming_zero(tmp_path, monkeypatch, duration):
    monkeypatch.setattr(sheets, "BLOCK_BYTES", 300)
    prof = Prof(tmp_path / "PROF_1", [*[Kernel()] * 7, Kernel(cells={"Task Duration(us)": duration})])
    with pytest.raises(InputError, match=rf"op_summary_\d+.csv, line 9: Task Duration\(us\) is '{duration}'"):
        kernels(prof.root)


DAMAGE = {
    "line 6: has 1. of the header's 22 columns: the file is truncated": lambda data: data[:-30],
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "the file is empty": lambda data: b"",
    "UTF-8": lambda data: data.decode().encode("utf-16"),
    r"no column Task Duration\(us\)": lambda data: data.replace(b"Duration(us)", b"Duration(ms)"),
    "line 7: .*a total": lambda data: data + b"Total,,,,,,,,,87.5" + b"," * 12 + b"\n",
    "mean the same": lambda data: data.replace(b"Task Wait Time(us)", b"Duration(us)"),
    r"line 2: Task Start Time\(us\) is 'noon": lambda data: data.replace(b"1784177144514943.513", b"noon"),
}


@pytest.mark.parametrize(("cause", "damage"), DAMAGE.items(), ids=DAMAGE)
def test_a_damaged_table_is_refused_by_name_and_cause(prof, cause, damage):
    prof.summary.write_bytes(damage(prof.summary.read_bytes()))
    with pytest.raises(InputError, match=f"{prof.summary.name}.*{cause}"):
        kernels(prof.root)


def test_a_truncated_database_is_refused_by_name(prof):
    prof.database.write_bytes(prof.database.read_bytes()[:9000])
    with pytest.raises(InputError, match=f"{prof.database.name}: is truncated"):
        kernels(prof.database)


def test_each_rank_is_one_capture_however_it_nests(tmp_path):
    plain, inner = Prof(tmp_path / "node0" / "PROF_1"), Prof(tmp_path / "rank1_ascend_pt" / "PROF_2")
    write_csv(inner.root.parent / "ASCEND_PROFILER_OUTPUT" / "kernel_details.csv", read_csv(inner.summary))
    (tmp_path / "node0" / "loop").symlink_to(tmp_path)
    assert [capture.root for capture in find_captures(tmp_path)] == [plain.root, inner.root.parent]
    assert [capture.root for capture in find_captures(plain.output)] == [plain.root]


def test_tables_gathered_in_one_folder_are_a_capture_each(prof, tmp_path):
    (tmp_path / "loose").mkdir()
    for name in ("kernel_details_0.csv", "kernel_details_1.csv"):
        shutil.copy(prof.summary, tmp_path / "loose" / name)
    assert [read_kernels(capture).num_rows for capture in find_captures(tmp_path / "loose")] == [5, 5]


def test_punctuation_in_a_path_stays_text(tmp_path):
    prof = Prof(tmp_path / "run [1] 50%?mode=rw#é*" / "PROF_1")
    assert kernels(prof.database).num_rows == kernels(prof.root.parent).num_rows == 5
