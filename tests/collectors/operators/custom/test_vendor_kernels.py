"""Both suites through `opledger run`, with the real pyasc and PyPTO in the worker's interpreter."""

import json
import os
import re
from pathlib import Path

import pytest
from ascend_host import ascend_cluster
from kernel_runs import DOUBLES, EXAMPLE, PYASC, PYPTO, entry, run

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.tasks.planning.suite import Suite

pytestmark = pytest.mark.vendor

ALL_ONES = 2**64 - 1


@pytest.fixture(scope="module")
def vendor_run(tmp_path_factory, request):
    python = os.environ.get("OPLEDGER_TEST_KERNELS_PYTHON")
    if not python:
        pytest.skip("OPLEDGER_TEST_KERNELS_PYTHON does not name an interpreter that .ci/kernels-env made")
    request.getfixturevalue("prefect")
    python = Path(python).absolute()

    def start(*suites, env=None, device="cpu", **measure):
        directory = tmp_path_factory.mktemp("kernels")
        # Both packages write into the home directory.
        own = {"HOME": str(directory), "XDG_CACHE_HOME": str(python.parents[1] / "cache")}
        own |= ascend_cluster(directory)["env"] if device == "npu" else {}
        cluster = {"python": str(python), "device": device, "env": own | (env or {})}
        return run(directory, *suites, cluster=cluster, **measure)

    return start


@pytest.fixture(scope="module")
def suites(vendor_run):
    return vendor_run("pyasc", "pypto")


def rows_of(outcome, prefix):
    rows = list(outcome.ledger[outcome.ledger.kernel_type.str.startswith(prefix)].itertuples())
    assert rows
    return rows


def instructions(source):
    """The calls of a kernel's Ascend C, with constants, masks and strides written out and tensors called T."""
    source = re.sub(r"AscendC::|static_cast<\w+>|\(float\)", "", source)
    values = dict(re.findall(r"constexpr \w+ (\w+) = (.+);", source))
    values |= dict.fromkeys(re.findall(r"Tensor<\w+> (\w+)", source), "T")

    def written_out(text):
        return re.sub(r"\w+", lambda word: values.get(word[0], word[0]), text)

    for name, items in re.findall(r"(\w+)(?:\[\] = )?\{(.+)\};", source):
        values[name] = f"{{{written_out(re.sub('[()]', '', items))}}}"
    return [written_out(call) for call in re.findall(r"\b[A-Z]\w+(?:<.*>)?\(.*\)(?=;)", source)]


def test_without_a_device_every_case_is_untimed_and_nothing_is_published(suites):
    assert (suites.status, suites.summary["cases"]) == (0, {"ok": 0, "untimed": 201})
    assert suites.ledger.median_us.isna().all() and not suites.ledger.sample_count.any()
    assert suites.summary["database"] is None and not suites.published()


@pytest.mark.parametrize(
    ("kernel", "name"),
    {
        **{f"Pyasc{name}": name for name in ("Abs", "Exp", "Ln", "Reciprocal", "Relu", "Rsqrt", "Sqrt", "Cast")},
        "PyascBitwiseNot": "Not",
        "PyascCastDeq": "CastDeq",
    }.items(),
)
def test_each_kernels_ascend_c_holds_its_instruction_and_arguments(suites, kernel, name):
    types = {"FLOAT16": ("half", 2), "FLOAT": ("float", 4), "INT16": ("int16_t", 2), "INT32": ("int32_t", 4)}
    forms = set()
    for row in suites.ledger[suites.ledger.kernel_type == kernel].itertuples():
        attrs, calls = json.loads(row.attrs), instructions(suites.kept(row, "kernel.cpp"))
        (source, source_size), (target, target_size) = (
            types.get(dtype, ("int8_t", 2)) for dtype in (row.input_dtypes, row.output_dtypes)
        )
        lanes, tile, counted = 256 // max(source_size, target_size), attrs["tile"], attrs["form"] == "count"
        mask = str(attrs.get("mask")).replace("[", "{").replace("]", "}")
        strides = f"{{1, 1, {lanes * target_size // 32}, {lanes * source_size // 32}}}"
        form, flag = (str(tile), "") if counted else (f"{mask}, {tile // lanes}, {strides}", ", 1")
        if name == "Cast":
            wanted = f"Cast<{target}, {source}{flag}>(T, T, RoundMode::CAST_{attrs['rounding'].upper()}, {form})"
        elif name == "CastDeq":
            wanted = f"CastDeq<int8_t, int16_t{flag}, 0, 0>(T, T, {form})"
            assert calls.index("SetDeqScale(5.000000000e-01, 3, true)") < calls.index(wanted)
        else:
            wanted = f"{name}{'' if counted else f'<{source}, 1>'}(T, T, {form})"
        assert calls.count(wanted) == 1, calls
        copies = [index for index, call in enumerate(calls) if call.startswith("DataCopy")]
        assert calls[copies[0]] == f"DataCopy(T, T, {tile})" and copies[0] < calls.index(wanted) < copies[1]
        forms.add(attrs["form"])
    assert forms == {"count", "mask", "bits"}


def test_gather_masks_ascend_c_holds_its_pattern_and_reads_the_remaining_count(suites):
    for row in rows_of(suites, "PyascGatherMask"):
        attrs, calls = json.loads(row.attrs), instructions(suites.kept(row, "kernel.cpp"))
        tile = attrs["tile"]
        form = f"1, {tile}, {{1, 1, 8, 0}}" if attrs["form"] == "count" else f"0, 0, {{1, {tile // 128}, 8, 0}}"
        wanted = f"GatherMask<half, defaultGatherMaskMode>(T, T, {attrs['pattern']}, {form}, "
        assert sum(call.startswith(wanted) for call in calls) == 1, calls
        assert ("GetGatherMaskRemainCount()" in calls) == row.kernel_type.endswith("RemainCount")


def test_pypto_programs_match_their_golden_values_and_their_time_is_called_an_estimate(suites):
    rows = rows_of(suites, "Pypto")
    assert len(rows) == 32
    for row in rows:
        assert re.search(r"checked on PyPTO's CPU interpreter; estimate, not a measurement: [1-9]\d+ cyc", row.reason)


def test_only_the_dependent_variant_has_tasks_that_wait(suites):
    for row in rows_of(suites, "PyptoAllHazards"):
        tasks = suites.kept(row, "tasks.csv").splitlines()[1:]
        assert len(tasks) == 2 * int(row.input_shapes.split(",")[0]) + 3
        assert any(not task.endswith(",") for task in tasks) == ("independent" not in row.attrs)


@pytest.fixture(scope="module")
def faults(vendor_run):
    operators = [entry(kernel, "fp16[512]") for kernel in ("IllegalMask", "DoesNotCompile")]
    operators += [entry(kernel, "fp32[5,8]") for kernel in ("VendorSegfault", "NoTileShape", "OneWrongElement")]
    operators += [entry(kernel, "fp32[5,8]") for kernel in ("NoLoop", "AllZeros")]
    return vendor_run({"plugins": str(DOUBLES / "faulty_kernels.py"), "operators": operators}, EXAMPLE)


@pytest.mark.parametrize(
    ("kernel", "status", "words"),
    [
        ("OneWrongElement", "wrong", "1 of 24 checked elements, from [2, 4] to [2, 4], in RAW consumer 1"),
        ("AllZeros", "wrong", "in WAW block: 0 where 85 was expected; it is all zeros"),
        ("IllegalMask", "error", "mask 512 is not within 1 to 128"),
        ("DoesNotCompile", "error", "pyasc cannot compile `asc.abs(out, x, mask=mask"),
        ("NoTileShape", "error", "tile shape not set, func Operation, file operation.cpp, line 184 (faulty_kernels.py"),
        ("NoLoop", "error", "did not check the compiled program"),
        ("VendorSegfault", "crashed", "SIGSEGV"),
    ],
)
def test_a_fault_fails_its_case_with_the_cause(faults, kernel, status, words):
    assert faults.row(kernel).status == status
    assert words in faults.row(kernel).reason


def test_the_run_goes_on_past_faults_and_the_example_works(faults):
    assert faults.status == 1 and faults.published() == {"MySoftplus"}
    assert faults.row("MySoftplusPyasc").status == faults.row("MySoftplusPypto").status == "untimed"
    assert "Ln(T, T, 1024)" in instructions(faults.kept(faults.row("MySoftplusPyasc"), "kernel.cpp"))
    assert "Abs<half, 1>(T, T, 512, 1, {1, 1, 8, 8})" in instructions(
        faults.kept(faults.row("IllegalMask"), "kernel.cpp")
    )


def test_on_a_simulator_small_kernels_compute_their_references_and_stay_untimed(vendor_run):
    """The simulator is a stand-in that runs the generated Ascend C on the host, launched by the real pyasc."""
    cases = list(Suite.load("pyasc").operator_cases(load_catalogue([PYASC])))
    small = [case for case in cases if case.inputs[0].numel == 16384 and case.attrs["tile"] != 4096]
    operators = [entry(case.kernel_type, str(case.inputs[0]), **case.attrs) for case in (*small, cases[6])]
    operators += [
        entry("PyascCast", f"{source}[2048]", to=target, rounding=rounding, form="bits", tile=256, cores=3)
        for source, target, rounding in (
            ("fp16", "uint8", "ceil"),
            ("int32", "fp32", "round"),
            ("fp32", "int64", "rint"),
        )
    ]
    operators += [entry("MySoftplusPyasc", "fp32[9,64]")]
    plugins = [PYASC, str(DOUBLES / "cann_on_host.py"), str(EXAMPLE.with_name("ascend_softplus"))]
    env = {"CANN_ON_HOST": str(DOUBLES), "LD_LIBRARY_PATH": "/absent/tools/simulator/Ascend910B3/lib"}
    outcome = vendor_run({"plugins": plugins, "operators": operators}, env=env)
    reasons = outcome.ledger.reason.value_counts().to_dict()
    simulated = "checked on CANN's simulator of Ascend910B3; estimate, not a measurement: 1000 simulated ticks"
    assert reasons.pop(simulated, 0) == len(operators) - 1, reasons
    assert "too large for CANN's simulator" in reasons.popitem()[0]
    assert set(outcome.ledger.status) == {"untimed"} and not outcome.published()


def test_on_an_npu_times_come_from_msprof_and_a_race_in_a_later_launch_is_caught(vendor_run):
    operators = [entry("PyascAbs", "fp16[8192]", form="bits", cores=4), entry("PyascGatherMask", "fp16[4096]")]
    operators += [entry(kernel, "fp32[5,8]") for kernel in ("Racing", "Failing", "Ordered")]
    plugins = [PYASC, PYPTO, str(DOUBLES / "cann_on_host.py")]
    suite = {"plugins": plugins, "operators": operators}
    outcome = vendor_run(suite, device="npu", env={"CANN_ON_HOST": str(DOUBLES)}, profiled_calls=4)
    for kernel, microseconds in (("PyascAbs", 5), ("PyascGatherMask", 3), ("Ordered", 7)):
        row = outcome.row(kernel)
        assert (row.status, row.timing, list(row.samples_us)) == ("ok", "kernel", [microseconds] * 4), row.reason
    wanted = f"Abs<half, 1>(T, T, {{{ALL_ONES}, {ALL_ONES}}}, 16, {{1, 1, 8, 8}})"
    assert wanted in instructions(outcome.kept(outcome.row("PyascAbs"), "kernel.cpp"))
    assert outcome.row("Racing").status == "wrong" and "in WAW block" in outcome.row("Racing").reason
    assert outcome.row("Failing").status == "error" and "device run failed" in outcome.row("Failing").reason
    assert outcome.published() == {"PyascAbs", "PyascGatherMask", "Ordered"}
