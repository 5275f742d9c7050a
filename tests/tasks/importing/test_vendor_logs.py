"""Logs in the formats of nccl-tests and hccl_test, with made-up times."""

import pytest
from made_up import A3, rows

H100 = "NVIDIA_H100_80GB_HBM3/pytorch/torch2.9.0_cuda12.8"
MIB = 2**20
HEADER = "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n"
SUMMARY = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 100\n"


def nccl_log(op="all_reduce", hosts=(4,), times=((8 * MIB, 80), (16 * MIB, 120)), gpu="NVIDIA H100 80GB HBM3"):
    ranks = [(host, device) for host, count in enumerate(hosts) for device in range(count)]
    text = "# nThread 1 nGpus 1 minBytes 8 maxBytes 8 step: 2(factor) iters: 20 agg iters: 1 validation: 1 graph: 0\n"
    for rank, (host, device) in enumerate(ranks):
        text += f"#  Rank {rank:2} Group  0 Pid  {rank + 70} on 9node{host} device  {device} [0x10] {gpu}\n"
    text += HEADER
    for size, us in times:
        count = size // 4 // (1 if op in ("all_reduce", "broadcast") else len(ranks))
        ratio = 1 if op == "broadcast" else (1 + (op == "all_reduce")) * (len(ranks) - 1) / len(ranks)
        out, within = (
            f"{time:7.2f} {size / time / 1e3:6.2f} {ratio * size / time / 1e3:6.2f}" for time in (us, us - 1)
        )
        reduction, root = "sum" if "reduce" in op else "none", 0 if op == "broadcast" else -1
        text += f"{size:12} {count:12} float {reduction:>6} {root:6} {out} 0 {within} "
        text += "N/A\n" if op == "all_to_all" else "0\n"
    return text + SUMMARY


def hccl_log(command="mpirun -n 16 ./bin/all_gather_test -b 8M -e 16M -d bfp16 -p 16", result="success"):
    text = f"{command}\nthe minbytes is 8388608, maxbytes is 16777216, iters is 20, warmup_iters is 5\n"
    text += "data_size(Bytes): | aveg_time(us): | alg_bandwidth(GB/s): | check_result:\n"
    lines = ((8 * MIB, 200, "success"), (16 * MIB, 300, result))
    return text + "".join(f"{size:<17} | {us:<14.2f} | {size / us / 1e3:<20.5f} | {end}\n" for size, us, end in lines)


@pytest.fixture
def imported(opledger, tmp_path):
    """Imports and publishes a log. The result gains `tables`: each one's (bytes, ranks, dtype, tier, us)."""

    def invoke(text, *options, stack=H100, name="out.log"):
        (tmp_path / name).write_text(text)
        result = opledger("import", name, "--stack", stack, *options)
        opledger("publish")
        paths = (tmp_path / "opledger-store/database").glob("*/*/*/hcom_*.csv")
        result.tables = {path.stem: [tuple(row.values())[:5] for row in rows(path)] for path in paths}
        return result

    return invoke


def table(ranks, tier, *times, dtype="DT_FLOAT"):
    return [(str(size), str(ranks), dtype, str(tier), f"{us:.1f}") for size, us in times]


PLAIN = {"hcom_allReduce_": table(4, 0, (8 * MIB, 80), (16 * MIB, 120))}


@pytest.mark.parametrize(
    ("op", "kernel", "shares"),
    [
        ("all_reduce", "hcom_allReduce_", 1),
        ("all_gather", "hcom_allGather_", 4),
        ("reduce_scatter", "hcom_reduceScatter_", 4),
        ("all_to_all", "hcom_alltoallv_", 1),
    ],
)
def test_a_collective_is_told_by_its_numbers_and_sized_as_the_simulator_sizes_it(imported, op, kernel, shares):
    assert imported(nccl_log(op)).tables == {kernel: table(4, 0, (8 * MIB // shares, 80), (16 * MIB // shares, 120))}


INFO = "9node0:70:70 [0] NCCL INFO Connected all rings 1 2 float sum\n"
AS_SAVED = {
    "library lines": lambda text: INFO + text.replace("-1 ", f"-1{INFO} ").replace(HEADER, HEADER + INFO),
    "version inside a row": lambda text: text.replace("-1 ", "-1NCCL version 2.27.3+cuda12.9\n ", 1),
    "mpirun tags": lambda text: "".join(f"[1,0]<stdout>:{line}" for line in text.splitlines(True)),
    "srun labels": lambda text: "".join(f" 0: {line}" for line in text.splitlines(True)),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
    "colours and a title": lambda text: "Job 17 started\n" + text.replace("float", "\x1b[1mfloat\x1b[0m"),
    "an old release": lambda text: (
        text.replace("Group  0 ", "").replace("root", "").replace(" -1 ", " ").replace("#wrong", "error")
    ),
    "named": lambda text: (
        f"# Collective test starting: all_reduce_perf\n{text}# Collective test concluded: all_reduce_perf\n"
    ),
    "from a web page": lambda text: text.replace("  ", " \xa0"),
    "twice": lambda text: text * 2,
}


@pytest.mark.parametrize("saved", AS_SAVED)
def test_a_log_as_people_keep_it_gives_the_same_rows_once(imported, saved):
    assert imported(AS_SAVED[saved](nccl_log())).tables == PLAIN
    assert "already imported" in imported(nccl_log()).out


def test_logs_of_one_and_of_several_hosts_get_their_tiers_on_one_grid(opledger, imported, tmp_path):
    once = ((8 * MIB, 80),)
    result = imported("".join(nccl_log(hosts=hosts, times=once) for hosts in ((4,), (4, 4), (1, 1))))
    expected = [*table(2, 0, *once), *table(4, 1, *once), *table(8, 0, *once)]
    assert result.tables == {"hcom_allReduce_": expected}
    assert imported(nccl_log(hosts=(2,), times=once)).tables["hcom_allReduce_"][1:2] == table(2, 1, *once)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("209.72 0", "209.72 12", "found errors in the result"),
        (" 120.00", "  12.00", "contradict each other"),
        ("4194304 float    sum", "4194304 float    max", "by sum only"),
        ("4194304 float", "4194304 int32", "not int32"),
    ],
)
def test_a_faulty_line_is_held_back(imported, old, new, reason):
    result = imported(nccl_log().replace(old, new))
    assert reason in " ".join(result.out.split())
    assert result.tables == {"hcom_allReduce_": PLAIN["hcom_allReduce_"][:1]}


def test_a_log_that_is_cut_short_loses_its_last_line(imported):
    result = imported(nccl_log().partition("0.00  139")[0].partition(" 120.00")[0] + " 12")
    assert ("cut short" in result.out, result.tables) == (True, {"hcom_allReduce_": PLAIN["hcom_allReduce_"][:1]})


@pytest.mark.parametrize(
    "text",
    [
        nccl_log("broadcast"),
        nccl_log().replace("agg iters: 1", "agg iters: 16"),
        nccl_log().replace(" time", " cputime"),
    ],
)
def test_what_is_not_the_time_of_one_of_our_collectives_is_only_recorded(imported, text):
    result = imported(text)
    assert (result.status, "0 can be published" in result.out, result.tables) == (0, True, {})


@pytest.mark.parametrize(
    ("text", "options", "stack", "words"),
    [
        (nccl_log(), (), A3, "out.log is output of nccl-tests, which times GPUs"),
        (
            nccl_log(gpu="NVIDIA A100-SXM4-80GB"),
            (),
            H100,
            "times of NVIDIA A100-SXM4-80GB, which cannot be filed under",
        ),
        (nccl_log(), ("--world-size", 8), H100, "--world-size is 8, but out.log shows 4 ranks"),
        (nccl_log(), ("--operator", "all_gather"), H100, "are those of all_reduce"),
        (nccl_log().replace("#  Rank  3", ""), (), H100, "those of no collective among 3 ranks"),
        (nccl_log().replace("#  Rank", ""), (), H100, "give their number as --world-size"),
        (
            nccl_log("all_gather")
            .replace(" 0 ", " N/A ")
            .replace("N/A Gr", "0 Gr")
            .replace("p  N/A", "p  0")
            .replace("e  N/A", "e  0"),
            (),
            H100,
            "--operator all_gather or all_to_all",
        ),
        (nccl_log().partition(HEADER)[0], (), H100, "holds no times"),
        (hccl_log(""), (), A3, "give --operator, such as all_reduce, and the ranks as --world-size"),
        (hccl_log(), ("--world-size", 8), A3, "--world-size is 8, but out.log shows 16 ranks"),
        (hccl_log("") * 2, ("--world-size", 8, "--operator", "all_reduce"), A3, "holds 2 runs of hccl_test"),
        (nccl_log().replace("#  Rank  1", ""), (), H100, "lists 3 ranks, but not rank 1"),
        (hccl_log(), (), H100, "out.log is output of hccl_test, which times Ascend NPUs"),
        ("a list of things to do", (), H100, "out.log: has no column"),
    ],
    ids=range(14),
)
def test_a_log_that_contradicts_the_user_or_says_too_little_is_refused(imported, text, options, stack, words):
    result = imported(text, *options, stack=stack)
    assert (result.status, result.tables, words in result.err) == (2, {}, True), result.err


def test_hccl_test_is_read_by_its_command_line(imported):
    expected = table(16, 1, (MIB // 2, 200), (MIB, 300), dtype="DT_BF16")
    assert imported(hccl_log(), stack=A3).tables == {"hcom_allGather_": expected}


def test_hccl_test_without_a_command_line_is_read_by_its_name_and_a_failed_check_is_held_back(imported):
    result = imported(hccl_log("", "failed"), "--world-size", 2, stack=A3, name="allreduce_2p.txt")
    assert ("taken to be in fp32" in result.out, result.tables) == (
        True,
        {"hcom_allReduce_": table(2, 2, (8 * MIB, 200))},
    )


def test_a_directory_of_logs_is_one_import(opledger, tmp_path):
    for op in ("all_reduce", "all_gather"):
        (tmp_path / f"{op}.out").write_text(nccl_log(op))
    (tmp_path / "failed.out").write_text(nccl_log(times=()))
    result = opledger("import", ".", "--stack", H100, "--json").json
    assert (len(result["imported"]), result["published"]) == (2, 4)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (nccl_log().replace("#wrong", "error").replace("0 OK", "8 FAILED"), (), "2 rows are held back"),
        (
            "NCCL version 2.18.3+cuda11.8\n" + nccl_log(),
            (),
            "made with CUDA 11.8, but is filed under a stack that names 12.8",
        ),
        (nccl_log(hosts=(2, 2)), ("--grid", 4), "shows 2 hosts of up to 2 ranks, and the grid [4]"),
        (nccl_log() + nccl_log(times=((8 * MIB, 70),)), (), "times the same cases as out.log:7"),
    ],
    ids=range(4),
)
def test_a_doubt_about_a_log_is_a_warning(imported, text, options, words):
    result = imported(text, *options)
    assert (result.status, words in result.out) == (0, True), result.out
