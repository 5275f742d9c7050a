import json
import random
import shutil
from dataclasses import asdict

import pytest
from synthetic_capture import STACK, START_NS, Hcom, Kernel, Prof, edit, read_csv, write_csv

from opledger.collectors.captures import sheets
from opledger.core.errors import InputError
from opledger.core.statistics import Statistics
from opledger.storage import ledger


def test_a_capture_becomes_profile_rows_and_a_manifest(prof, importer):
    result = importer(prof.root)
    add = importer.ledger.set_index("kernel_type").loc["Add"]
    assert (add.source, add.status, add.sample_count, add.median_us) == ("profile", "ok", 3, 11)
    assert (add.input_shapes, add.core_type, add.op_state) == ("16,512;16,512", "AI_VECTOR_CORE", "dynamic")
    assert json.loads(add.counters)["aiv_time(us)"] == pytest.approx(35 / 6)
    assert add.measured_at.value == START_NS + 4 * 1_000_001
    manifest = json.loads((importer.store.runs / result.run_id / "manifest.json").read_text())
    assert (manifest["kind"], manifest["state"]) == ("import", "finished")


def test_statistics_across_blocks_equal_those_of_the_samples(tmp_path, importer, monkeypatch):
    monkeypatch.setattr(sheets, "BLOCK_BYTES", 2000)
    generator = random.Random(1)
    kernels = [Kernel(f"Op{generator.randrange(1 + row // 9)}", generator.randrange(1, 9999) / 8) for row in range(300)]
    importer(Prof(tmp_path / "PROF_1", kernels).root)
    rows = importer.ledger.to_dict("records")
    assert len(rows) == len({kernel.type for kernel in kernels})
    for row in rows:
        expected = asdict(Statistics.of([kernel.us for kernel in kernels if kernel.type == row["kernel_type"]]))
        assert {name: row[name] for name in expected} == pytest.approx(expected)
        assert json.loads(row["counters"])["aiv_time(us)"] == pytest.approx(expected["mean_us"] / 2)


def test_dtypes_and_formats_keep_kernels_apart(tmp_path, importer):
    kernels = [Kernel("Mul", 6.3, dtypes="INT64;INT64"), Kernel("Mul", 2.3, dtypes="FLOAT;FLOAT")]
    kernels.append(Kernel("Mul", 4.0, dtypes="FLOAT;FLOAT", cells={"Input Formats": "NCHW;NCHW"}))
    importer(Prof(tmp_path / "PROF_1", kernels).root)
    assert importer.ledger.median_us.tolist() == [6.3, 2.3, 4.0]


def test_a_blanked_counter_is_left_out_of_the_mean(tmp_path, importer):
    result = importer(Prof(tmp_path / "PROF_1", [Kernel(cells={"aiv_time(us)": 115e6}), Kernel(us=20)]).root)
    assert [finding.check for finding in result.findings] == ["counters"]
    assert (importer.ledger.mean_us[0], json.loads(importer.ledger.counters[0])["aiv_time(us)"]) == (15, 10)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (Kernel("custom", shapes="N/A"), "no shape"),
        (Kernel(shapes=";"), "no shape: every input is a scalar"),
        (Kernel(shapes="-1,512;16,512"), "no shape"),
        (Kernel(shapes="batch,512"), "no shape"),
        (Kernel(cells={"Input Data Types": "N/A"}), "no dtype"),
        (Kernel("N/A", name="add_kernel"), "no type"),
        (Kernel("../../../escape"), "unsafe name"),
        (Kernel(us=0), "no duration"),
        (Kernel("hcom_allReduce_", name="AivKernel", core="COMMUNICATION"), "duplicate"),
        (Hcom("broadcast"), "no table"),
        (Hcom(dtype="INT32"), "no table"),
        (Hcom("alltoallv"), "no size"),
        (Hcom(count=0), "no size"),
        (Hcom(), "no tier"),
    ],
)
def test_what_cannot_be_published_stays_with_its_reason_and_time(tmp_path, importer, kernel, reason):
    importer(Prof(tmp_path / "PROF_1", [Kernel(us=7), kernel, kernel]).root)
    good, kept = importer.ledger.itertuples()
    assert (good.status, good.median_us, kept.status, kept.sample_count) == ("ok", 7, "unpublishable", 2)
    assert kept.reason.startswith(reason)
    assert importer.total_us == 7 + 2 * kernel.us
    assert not list(tmp_path.rglob("escape*"))


def test_a_capture_counts_once_however_it_is_named(tmp_path, importer):
    ranks = [Prof(tmp_path / "job" / f"PROF_{rank}", start_ns=START_NS + rank * 500) for rank in range(2)]
    assert importer(tmp_path / "job").kernels == 10
    copies = [shutil.copy(ranks[1].summary, tmp_path / "mine.csv"), shutil.copy(ranks[1].database, tmp_path / "a.db")]
    copies.append(shutil.copytree(ranks[0].root, tmp_path / "elsewhere"))
    for path in (tmp_path / "job", ranks[0].root, ranks[0].database, ranks[0].slice()[2], *copies):
        assert importer(path).run_id is None
    assert importer.total_us == 2 * 87.5


def test_a_copy_inside_the_same_parent_counts_once(prof, importer):
    shutil.copytree(prof.root, prof.root.with_name("PROF_copy"))
    result = importer(prof.root.parent)
    assert (len(result.imported), len(result.already_imported), result.kernels) == (1, 1, 5)


def test_a_nanosecond_of_rounding_does_not_make_another_capture(prof, importer):
    importer(prof.summary)
    prof.sql("UPDATE TASK SET startNs = startNs + 1")
    assert importer(prof.database).run_id is None


@pytest.mark.parametrize("other", [Kernel(us=10.5), Kernel(shapes="8,8;8,8"), Kernel(cells={"Device_id": 1})])
def test_another_capture_with_the_same_times_is_imported(tmp_path, importer, other):
    importer(Prof(tmp_path / "PROF_1", [Kernel()]).root)
    assert importer(Prof(tmp_path / "PROF_2", [other]).root).kernels == 1


def test_an_import_that_failed_to_write_can_be_repeated(prof, importer, monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(ledger, "append", full)
        importer(prof.root)
    assert importer(prof.root).kernels == 5


def test_one_damaged_rank_records_nothing(prof, importer):
    edit(Prof(prof.root.with_name("PROF_2")).summary, ",2.5,", ",fast,")
    with pytest.raises(InputError, match=r"PROF_2.*'fast'"):
        importer(prof.root.parent)
    assert not importer.store.measurements.exists()


def test_a_capture_without_kernels_is_refused(tmp_path, importer):
    with pytest.raises(InputError, match="holds no kernels"):
        importer(Prof(tmp_path / "PROF_1", []).root)


def test_lost_rows_are_a_warning(prof, importer):
    rows = read_csv(prof.summary)
    write_csv(prof.summary, rows[:2] + rows[3:])
    assert [(finding.check, finding.severity) for finding in importer(prof.root).findings] == [
        ("op-statistic", "warning")
    ]


def test_recorded_versions_are_kept_and_compared_with_the_stack(prof, importer):
    (prof.root.parent / "profiler_info_0.json").write_text('{"cann_version": "8.3.RC1", "torch_npu_version": "2.7.1"}')
    said = [(each.check, each.expected, each.seen) for each in importer(prof.root.parent).findings]
    assert said == [("stack", "8.5", "8.3.RC1"), ("stack", "2.9.0", "2.7.1")]
    assert json.loads(importer.ledger.libraries[0]) == {"cann": "8.3.RC1", "torch_npu": "2.7.1"}


@pytest.mark.parametrize(("ranks", "tier"), [([0, 1], 2), ([4, 6], 1), ([0, 16], 0)])
def test_a_collectives_tier_comes_from_its_real_ranks(tmp_path, importer, ranks, tier):
    importer(Prof(tmp_path / "PROF_1", [Hcom(), Hcom(us=70)], groups={"group_0": ranks}).root)
    (row,) = importer.ledger.itertuples()
    assert (row.status, row.kernel_type, row.input_dtypes, row.grid) == ("ok", "hcom_allReduce_", "DT_BF16", "48,8,2")
    assert (row.message_bytes, row.num_devices, row.topology_tier, list(row.ranks)) == (2048, 2, tier, ranks)
    assert row.median_us == 60


def test_message_bytes_is_the_shard_for_gather_and_scatter(tmp_path, importer):
    kernels = [Hcom(op, dtype="FP32", rank_size=4) for op in ("allGather", "reduceScatter")]
    importer(Prof(tmp_path / "PROF_1", kernels).root, world_size=4)
    assert importer.ledger.message_bytes.tolist() == [4096, 4096]
    assert importer.ledger.input_shapes.tolist() == ["1024", "4096"]


@pytest.mark.parametrize(
    ("groups", "options", "reason"),
    [
        (None, {"world_size": 8}, "ranks are not listed"),
        ({"group_0": [0, 1, 2]}, {}, "ranks are not listed"),
        ({"group_0": [0, 9]}, {"grid": (2, 2), "stack": "ASCEND_LAB/vllm_ascend/v1"}, "outside grid"),
        ({"group_0": [0, 1]}, {"stack": "ASCEND_LAB/vllm_ascend/v1"}, "give --grid"),
    ],
)
def test_a_tier_is_never_guessed(tmp_path, importer, groups, options, reason):
    importer(Prof(tmp_path / "PROF_1", [Hcom()], groups=groups).root, **options)
    (row,) = importer.ledger.itertuples()
    assert (row.status, row.message_bytes) == ("unpublishable", 2048)
    assert reason in row.reason


def test_importing_again_with_the_missing_fact_adds_only_the_collectives(prof, importer):
    total_us = importer(prof.root).total_us
    assert importer(prof.root, world_size=2).cases == {"ok": 1}
    assert importer(prof.root, world_size=2).run_id is None
    assert importer.total_us == pytest.approx(total_us)
    first, again = importer.ledger[importer.ledger.kernel_type == "hcom_allReduce_"].itertuples()
    assert (again.sample_count, again.counted_in) == (1, first.run_id)


@pytest.mark.parametrize("stack", ["CPU_test/pytorch/torch2.13.0", "NVIDIA_H100/pytorch/torch2.9.0_cuda12.8"])
def test_a_capture_is_not_filed_under_another_vendors_device(prof, importer, stack):
    with pytest.raises(InputError, match="not an Ascend stack"):
        importer(prof.root, stack)
    assert not importer.store.measurements.exists()


def test_the_timeline_gives_sizes_where_there_is_no_database(prof, importer):
    prof.database.unlink()
    listed = {"parallel_group_info": {"group_0": {"global_ranks": [2, 4]}}}
    (prof.root / "profiler_metadata.json").write_text(json.dumps(listed))
    importer(prof.root)
    row = importer.ledger.set_index("kernel_type").loc["hcom_allReduce_"]
    assert (row.status, row.message_bytes, row.topology_tier) == ("ok", 2048, 1)


def test_link_traffic_is_kept_but_is_not_a_message_size(prof, importer):
    prof.database.unlink()
    prof.timeline.unlink()
    links = {link: {"Transit Size(MB)": size} for link, size in (("HCCS", 1.5), ("SDMA", 1.5), ("RDMA", 0.5))}
    operations = {"hcom_allReduce__586_4_1@17": {"Communication Bandwidth Info": links}}
    (prof.output / "communication.json").write_text(json.dumps({"step": {"collective": operations}}))
    importer(prof.root, world_size=2)
    row = importer.ledger.set_index("kernel_type").loc["hcom_allReduce_"]
    assert (row.status, json.loads(row["attrs"])) == ("unpublishable", {"transit_bytes": 2_000_000})


def test_a_broken_timeline_costs_only_the_sizes(prof, importer):
    prof.database.unlink()
    prof.timeline.write_text('[{"name": ')
    result = importer(prof.root)
    assert (result.kernels, [finding.check for finding in result.findings]) == (5, ["collective-sizes"])


def test_each_stack_has_its_own_imports(prof, importer):
    importer(prof.root)
    assert importer(prof.root, STACK.replace("0.15", "0.16")).kernels == 5


def test_a_kernel_faster_than_the_peak_is_kept_but_not_published(tmp_path, importer):
    shapes = {0.5: "8192,8192;8192,8192", 5000: "8192,8192;4096,8192"}
    importer(Prof(tmp_path / "PROF_1", [Kernel("MatMulV2", us, cell) for us, cell in shapes.items()]).root)
    assert importer.ledger.reason.str.partition(":")[0].tolist() == ["implausible", ""]


def test_a_collective_that_mostly_waited_is_kept_but_not_published(tmp_path, opledger):
    reductions = [Hcom(us=79_000, count=1024), Hcom(us=300, count=2048), Hcom(us=200, count=4096)]
    result = opledger(
        "import", Prof(tmp_path / "PROF_1", reductions).root, "--stack", STACK, "--world-size", 2, "--json"
    )
    assert result.json["cases"] == {"ok": 2, "unpublishable": 1}
    assert [reason.partition(":")[0] for reason in result.json["unpublishable"]] == ["mostly waiting"]


def test_a_slip_in_the_grid_or_the_devices_name_shows_at_once(prof, opledger):
    assert (
        "lays ATLAS_800_A3_752T_128G_DIE out as" in opledger("import", prof.root, "--stack", STACK, "--grid", "2,4").err
    )
    assert "is it misspelt?" in opledger("import", prof.root, "--stack", STACK.replace("DIE", "DEI")).out
