"""The public surface, as released in opledger 0.1.0 and listed in docs/api.md.

Each test allows additions, and fails on a removal or a rename. When a release adds to the surface, add to these lists.
"""

import inspect
import io
import json
import os
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from importlib import import_module, metadata
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml
from runs import PATIENT
from synthetic_capture import Prof

from opledger.cli.main import main

CHECKOUT = Path(__file__).parents[2]
# A plugin, a suite and a program of a user of that release.
USER = Path(__file__).with_name("release_0_1")
A3 = "ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5"
OPERATORS = "opledger.collectors.operators"

EXPORTS = {
    "opledger": "Answer Database InputError NotMeasured OpledgerError Row",
    OPERATORS: """Call Case DryRun Expected Maker Operator Picker Reference Tensor TensorSpec exact expect
        integer_attributes lazy_import requested require slots torch torch_dtype torch_npu""",
    f"{OPERATORS}.custom": "PyascKernel PyptoProgram",
}
ATTRIBUTES = {
    "opledger:Answer": "kind latency_us rows spread run_ids",
    "opledger:Database": "kernels",
    "opledger:Row": "inputs outputs attrs latency_us spread source run_id",
    f"{OPERATORS}:Case": "kernel_type inputs outputs attrs id",
    f"{OPERATORS}:TensorSpec": "shape dtype format absent logical_shape numel nbytes tiled",
    f"{OPERATORS}:Operator": """kernel_type ascend serves version takes_empty_inputs needs_profiler
        checks_every_launch restarts_after_error""",
    f"{OPERATORS}.custom:PyptoProgram": "pass_tolerance",
}
# `...` stands for a default that has no literal.
SIGNATURES = {
    "opledger": {
        "Database": lambda directory: 0,
        "Database.kernel": lambda self, name, inputs, *, outputs="", attrs=None: 0,
        "Database.collective": lambda self, op, message_bytes, num_devices, *, tier=None, dtype=None: 0,
    },
    OPERATORS: {
        "Case.of": lambda kernel_type, inputs, outputs=(), attrs=None: 0,
        "DryRun": lambda reason, outputs=None, files=...: 0,
        "Expected": lambda values, where=..., rtol=None, atol=0.0, regions=...: 0,
        "Maker.like": lambda self, spec: 0,
        "Maker.normal": lambda self, spec, mean=0.0, std=1.0: 0,
        "Maker.uniform": lambda self, spec, low, high: 0,
        "Maker.integers": lambda self, spec, low, high: 0,
        "Maker.distinct": lambda self, spec, below: 0,
        "Maker.values": lambda self, spec, values: 0,
        "Picker.indices": lambda self, size, limit=32: 0,
        "Picker.along": lambda self, tensor, axis, limit=32: 0,
        "Picker.rows": lambda self, tensor: 0,
        "Reference": lambda api, aclnn=(): 0,
        "TensorSpec": lambda shape, dtype, format="ND": 0,
        "exact": lambda tensor: 0,
        "expect": lambda spec, name, shape, *dtypes: 0,
        "integer_attributes": lambda case, **defaults: 0,
        "lazy_import": lambda name: 0,
        "requested": lambda case, why: 0,
        "require": lambda condition, message: 0,
        "slots": lambda case, *names, optional=0: 0,
        "torch_dtype": lambda name: 0,
    },
    "opledger.flows.nightly": {
        "nightly.fn": lambda cluster="", stack="", suite="", trace="", operators=..., incremental=False: 0,
    },
    "opledger.flows.cluster": {
        "collect.fn": (
            lambda cluster, stack="", suite="", trace="", operators=..., incremental=False, budget="", resume=False: 0
        ),
    },
    "opledger.cli.main": {"script": lambda: 0},
}
# The methods that plugins override. These cannot gain a parameter, because a plugin's own method would lack it.
OVERRIDDEN = {
    **{
        f"{OPERATORS}:Operator.{name}": "self case"
        for name in ("outputs", "attributes", "layout", "flops", "bytes_moved", "footprint", "ranks")
    },
    **{f"{OPERATORS}:Operator.{name}": "self case tensors" for name in ("portable", "npu", "dry_run", "listings")},
    f"{OPERATORS}:Operator.inputs": "self case make",
    f"{OPERATORS}:Operator.reference": "self case tensors pick",
    f"{OPERATORS}.custom:PyascKernel.launch": "self case tensors",
    f"{OPERATORS}.custom:PyptoProgram.program": "self case tensors",
}
PLUGINS = {
    f"{OPERATORS}.custom.pyasc_unary": """PyascAbs PyascRelu PyascBitwiseNot PyascExp PyascLn PyascSqrt PyascReciprocal
        PyascRsqrt PyascCast PyascCastDeq PyascGatherMask PyascGatherMaskRemainCount""",
    f"{OPERATORS}.custom.pypto_hazards": "PyptoWriteAfterWrite PyptoReadAfterWrite PyptoWriteAfterRead PyptoAllHazards",
}
OPTIONS = {
    "run": "--config --suite --trace --operator --cluster --stack --resume --incremental --budget --store --json",
    "plan": "--config --suite --trace --operator --cluster --stack --incremental --store --json",
    "validate": "--trace --config --suite --cluster --stack --database --duration --tolerance --store --json",
    "publish": "--config --store --json",
    "rollback": "--to --list --store --json",
    "mapping": "--stack --store --json",
    "verify": "--json",
    "pull": "--stack --snapshot --store --json",
    "diff": "--stack --trace --min-change --fail-above --fail-on-lost --top --store --json",
    "report": "--output -o --against --trace --store --json",
    "query": "--attr --outputs --bytes --ranks --tier --dtype --exact --database --stack --store --json",
    "accept": "--all --operator --stack --store --json",
    "check": "--expect --set --json",
    "import": "--stack --store --grid --world-size --json",
    "doctor": "--config --cluster --stack --json",
    "derive": "--store --json",
    "init": "--services --json",
    "deploy": "--config --store --print --json",
    "serve": "--config --store --port",
}
EVERY_CONFIGURATION_KEY = f"""
suites: quick
traces: []
measure: &measure
  {{mode: kernel, profiler: torch_npu, profiled_calls: 5, cache: hot, precision: 0.1, max_sampling_time: 2s,
   max_spread: 1, max_uncertainty: 1, case_timeout: 1m, startup_timeout: 1m, export_timeout: 1m, device_wait: 1h}}
history: {{check: false, min_change: 0.1, max_age: 7d, canary: 0.1}}
keep: {{snapshots: 5, captures: 1d}}
nightly: {{cron: 0 2 * * *, timezone: UTC, store: nights, reports: pages, work_pool: nights}}
collect: &collect {{timeout: 1h, worker_wait: 1m, silence: 1m, retries: 1, retry_delay: 1m}}
clusters:
  one: {{stack: {A3}}}
  many:
    device: npu
    devices: [0, 1]
    hosts: [node1, {{name: node2, address: 127.0.0.1}}]
    ssh: [ssh, -q]
    grid: [2, 2]
    python: python3
    prefix: [env]
    env: {{NAME: value}}
    peak: {{tera_ops: 300, memory_gb_s: 1600, link_gb_s: 200}}
    tolerate_health: Warning
    stacks: [{{stack: {A3}, python: python3, prefix: [env], env: {{NAME: value}}}}]
    suites: collectives
    traces: []
    measure: *measure
    collect: *collect
    work_pool: many
"""
EVERY_SUITE_KEY = """
description: Every key.
plugins: []
operators:
  - {kernel: Add, inputs: "fp32[T,64]; fp32[T,64]", sweep: {T: [8, 64]}, refine: {along: T, multiple_of: 8, effort: 2}}
  - {kernel: Cast, inputs: "fp32[8]", outputs: "bf16[8]"}
  - {kernel: TopKV2, inputs: "fp32[4,64]", attrs: {k: 2}}
collectives:
  - {ops: all_reduce, dtypes: bf16, bytes: [1KiB, 4KiB], ranks: 2, tiers: 2, refine: bytes}
traces:
  - {trace: trace.json, tokens: [], contexts: []}
databases: []
"""
MAPPING_KEYS = """version device cann_version pytorch_version op_plugin_version collection_date grid_shape
    communication_data_ref communication_fallback interpolation_policy provenance operator_mappings
    torch_npu_reference"""
COLUMNS = {
    "string": """run_id case_id stack kernel_type input_shapes input_dtypes input_formats output_shapes output_dtypes
        output_formats attrs source status reason timing cache place launched_kernels core_type op_state counters
        device_name driver libraries environment grid opledger_version""",
    "timestamp[ns, tz=UTC]": "measured_at",
    "int64": "sample_count message_bytes num_devices topology_tier flops bytes_moved attempts operator_version",
    "double": """median_us mean_us std_us min_us spread uncertainty algorithm_bandwidth_gb_s bus_bandwidth_gb_s
        device_seconds""",
    "list<element: double>": "samples_us rank_median_us",
    "list<element: int64>": "ranks",
}


def file_names(directory):
    return [path.name for path in directory.iterdir()]


def missing(names, present):
    return set(names.split()) - set(present)


@pytest.mark.parametrize("module", EXPORTS)
def test_a_package_exports_its_names(module):
    package = import_module(module)
    assert not missing(EXPORTS[module], [name for name in package.__all__ if hasattr(package, name)])


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_class_has_its_attributes(name):
    cls = resolve_name(name)
    declared = [field for base in cls.__mro__ for field in inspect.get_annotations(base)]
    assert not missing(ATTRIBUTES[name], [*dir(cls), *declared])


@pytest.mark.parametrize(("module", "name"), [(module, name) for module in SIGNATURES for name in SIGNATURES[module]])
def test_a_function_takes_the_calls_that_it_took(module, name):
    added = dict(inspect.signature(resolve_name(f"{module}:{name}")).parameters)
    order = list(added)
    for position, released in enumerate(inspect.signature(SIGNATURES[module][name]).parameters.values()):
        present = added.pop(released.name)
        assert present.kind == released.kind
        assert present.kind != present.POSITIONAL_OR_KEYWORD or order[position] == released.name
        if released.default is not released.empty:
            assert present.default is not present.empty and released.default in (..., present.default)
    assert all(each.default is not each.empty for each in added.values())


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_a_method_that_plugins_override_has_the_same_parameters(name):
    assert list(inspect.signature(resolve_name(name)).parameters) == OVERRIDDEN[name].split()


@pytest.mark.parametrize("module", PLUGINS)
def test_a_built_in_plugin_declares_its_kernels(module):
    classes = filter(inspect.isclass, vars(import_module(module)).values())
    assert not missing(PLUGINS[module], [getattr(cls, "kernel_type", None) for cls in classes])


def test_the_console_script_and_the_module_start_the_command_line(monkeypatch):
    (script,) = metadata.distribution("opledger").entry_points.select(group="console_scripts", name="opledger")
    assert script.value == "opledger.cli.main:script"
    calls = []
    monkeypatch.setattr("opledger.cli.main.script", lambda: calls.append("script"))
    runpy.run_module("opledger", run_name="__main__")
    assert calls == ["script"]


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_has_its_options(opledger, command):
    result = opledger(command, "--help")
    listed = " ".join(re.findall(r"(?m)^  (-[\w-]+(?:, -[\w-]+)*)", result.out)).replace(",", "").split()
    assert (result.status, missing(OPTIONS[command], listed)) == (0, set())


def test_the_configuration_takes_its_keys_and_no_others(opledger, tmp_path):
    (tmp_path / "opledger.yaml").write_text(EVERY_CONFIGURATION_KEY)
    result = opledger("deploy", "--print")
    assert result.status == 0, result.err
    (tmp_path / "opledger.yaml").write_text(EVERY_CONFIGURATION_KEY.replace("canary:", "sparrow:"))
    assert opledger("deploy", "--print").status == 2


def test_a_suite_takes_its_keys_and_its_cases_keep_their_ids(opledger, tmp_path):
    x, weight = (f"tensor(..., device='meta', size=({size}), dtype=torch.bfloat16)" for size in ("4, 64", "64, 64"))
    product = {"Inputs": f"({x}, {weight}) kwargs: {{}}", "Output": x}
    events = [{"ph": "X", "name": "aten.mm.default", "dur": 1, "args": product}]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    (tmp_path / "suite.yaml").write_text(EVERY_SUITE_KEY)
    result = opledger("plan", "--suite", "suite.yaml", "--stack", A3, "--json")
    assert result.status == 0, result.err
    assert {(case["id"], case["kernel_type"], case["input_shapes"]) for case in result.json["cases"]} >= {
        ("10feda8d8434ed5b3f51", "MatMulV2", "4,64;64,64"),
        ("263750452f5dbba17c9a", "Add", "8,64;8,64"),
        ("be7b0e4c7459246dfa21", "Cast", "8"),
        ("b8ee4fba08609dce2bb5", "TopKV2", "4,64"),
        ("7cd66a4d9a0f4b8ed4cd", "hcom_allReduce_", "512"),
    }
    assert not missing("stack cases unsupported free_share refinement_candidates", result.json)
    assert not missing("id kernel_type input_shapes attrs ranks share state need reason", result.json["cases"][0])


def test_deployments_name_the_entry_points_and_variables_that_servers_have_stored(opledger):
    opledger("init")
    deployments = yaml.safe_load(opledger("deploy", "--print").out)["deployments"]
    entry_points = [each["entrypoint"] for each in deployments]
    assert not missing("opledger.flows.nightly.nightly opledger.flows.cluster.collect", entry_points)
    for each in deployments:
        assert not missing(
            "OPLEDGER_DEPLOYED_CONFIG OPLEDGER_DEPLOYED_STORE", each["work_pool"]["job_variables"]["env"]
        )


@pytest.mark.parametrize(
    ("variable", "cluster", "event"),
    [
        ("OPLEDGER_CONFIG", "", "opledger.night.completed"),
        ("OPLEDGER_DEPLOYED_CONFIG", "", "opledger.night.completed"),
        ("OPLEDGER_CONFIG", "unknown", "opledger.night.failed"),
    ],
)
def test_a_night_reads_its_variables_and_ends_with_an_event(prefect, monkeypatch, tmp_path, variable, cluster, event):
    module, events = import_module("opledger.flows.nightly"), []
    (tmp_path / "config.yaml").write_text("suites: quick")
    monkeypatch.delenv("OPLEDGER_CONFIG", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "config.yaml"))
    monkeypatch.setenv("OPLEDGER_DEPLOYED_STORE", str(tmp_path / "elsewhere"))
    # A night with clusters needs Prefect workers, as in tests/flows/test_nights.py.
    monkeypatch.setattr(module, "collect_all", lambda *_: [])
    monkeypatch.setattr(module, "emit_event", lambda name, resource, payload: events.append((name, resource, payload)))

    state = module.nightly(cluster=cluster, return_state=True)

    ((name, resource, payload),) = events
    assert (name, resource["prefect.resource.id"]) == (event, f"opledger.night.{state.state_details.flow_run_id}")
    assert not missing("message failed_clusters snapshot errors warnings report", payload)
    assert (tmp_path / "elsewhere").exists() == (event == "opledger.night.completed")


@pytest.fixture(scope="module")
def run(prefect, tmp_path_factory):
    """`opledger run` of the user's suite, on this machine's CPU."""
    directory = tmp_path_factory.mktemp("released")
    config = {"clusters": {"test": {"device": "cpu"}}, "measure": PATIENT}
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    store, locks = directory / "opledger-store", directory / "locks"
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as out:
        patch.chdir(directory)
        patch.setenv("OPLEDGER_LOCK_DIR", str(locks))
        patch.setattr(
            sys, "argv", ["opledger", "run", "--config", "config.yaml", "--suite", f"{USER}/suite.yaml", "--json"]
        )
        with pytest.raises(SystemExit) as ending:
            main()
    assert not ending.value.code, out.getvalue()
    ledger = pd.read_parquet(store / "measurements")
    return SimpleNamespace(summary=json.loads(out.getvalue()), store=store, locks=locks, ledger=ledger)


def test_a_run_locks_its_devices_in_the_directory_that_the_variable_names(run):
    assert f"cpu{min(os.sched_getaffinity(0))}.lock" in file_names(run.locks)


def test_the_store_has_its_layout(run):
    database = run.store / "database" / run.summary["stack"]
    assert run.summary["database"] == str(database)
    assert not missing("op_mapping.yaml UserSoftsign.csv", file_names(database))
    assert (run.store / "database").resolve() == run.store.resolve() / "snapshots" / run.summary[
        "snapshot"
    ] / "database"
    assert not missing(
        "manifest.json plan.json journal.jsonl findings.json", file_names(run.store / "runs" / run.summary["run_id"])
    )


def test_the_ledger_has_its_columns_with_their_types(run):
    schema = pq.read_schema(next((run.store / "measurements").rglob("*.parquet")))
    released = {name: kind for kind, names in COLUMNS.items() for name in names.split()}
    assert {field.name: str(field.type) for field in schema if field.name in released} == released
    assert b"opledger.format_version" in schema.metadata


def test_a_run_reports_its_keys(run):
    keys = "ok run_id cluster stack database snapshot cases already_measured kernels findings needs"
    assert not missing(keys, run.summary)


@pytest.mark.parametrize(
    ("command", "status", "keys"),
    [
        ("publish --store {store}", 0, "ok snapshot databases findings"),
        ("rollback --list --store {store}", 0, "ok snapshot history"),
        ("mapping --stack {stack} --store {store}", 0, MAPPING_KEYS),
        ("verify {database}", 0, "ok findings"),
        ("import {database} --stack {stack}", 0, "ok stack path run_id tables rows cases unpublishable findings"),
        ("pull copy --stack {stack} --store {store}", 0, "ok stack snapshot files changed database"),
        ("diff {database} {database}", 0, "ok failures diffs"),
        ("report --store {store}", 0, "ok verdict report findings"),
        ("accept --store {store}", 0, "ok accepted held snapshot findings"),
        ("query UserSoftsign fp32[16,64] --store {store}", 0, "ok stack kind latency_us spread run_ids rows"),
        ("query UserSoftsign fp32[99,64] --store {store}", 1, "ok error"),
        ("query UserSoftsign fp32[ --store {store}", 2, "ok error"),
        ("check {capture}", 0, "ok findings"),
        (
            "import {capture} --stack {a3}",
            0,
            "ok stack run_id imported already_imported kernels total_us cases findings",
        ),
        ("init", 0, "ok config written"),
    ],
)
def test_a_command_has_its_exit_status_and_json_keys(run, opledger, tmp_path, command, status, keys):
    places = run.summary | {"store": run.store, "capture": Prof(tmp_path / "capture/PROF_000001_1_x").root, "a3": A3}
    result = opledger(*(word.format_map(places) for word in command.split()), "--json")
    assert (result.status, missing(keys, result.json)) == (status, set())


def test_the_sampling_benchmark_has_its_command_line_and_points_file(tmp_path):
    shapes = [(m, n, 64) for m in range(1, 33) for n in (64, 128)]
    surface = pd.DataFrame(shapes, columns=["m", "n", "k"]).eval("latency = 0.01 + m * n / 1e5")
    surface.assign(gemm_dtype="float16").to_parquet(tmp_path / "surface.parquet")
    arguments = ["surface.parquet", "--points", "points.csv", "--dtype", "float16"]
    subprocess.run([sys.executable, CHECKOUT / "benchmarks/sampling.py", *arguments], cwd=tmp_path, check=True)
    points = pd.read_csv(tmp_path / "points.csv")
    assert list(points) == ["m", "n", "k"]
    assert set() < set(points.itertuples(index=False, name=None)) <= set(shapes)


def test_a_plugin_of_the_release_is_measured_and_mapped_unchanged(run):
    assert run.summary["cases"] == {"ok": 3}
    (row,) = run.ledger[run.ledger.kernel_type == "UserScaledRowSum"].itertuples()
    assert (row.case_id, row.operator_version, row.flops, row.bytes_moved) == ("ac242a025c00929f9f7d", 3, 320, 1280)
    assert (
        run.store / "runs" / row.run_id / "kernels" / row.case_id / "kernel.txt"
    ).read_text() == "sum of 320 elements"
    mapping = yaml.safe_load(Path(run.summary["database"], "op_mapping.yaml").read_text())
    assert mapping["operator_mappings"]["user.softsign.default"]["kernel_type"] == "UserSoftsign"


def test_a_program_of_the_release_gets_its_answers_unchanged(run):
    answers = json.loads(subprocess.check_output([sys.executable, USER / "program.py", run.store]))
    medians = dict(zip(run.ledger.input_shapes, run.ledger.median_us, strict=True))

    def row(size, output):
        return [f"fp32[{size}]", f"fp32[{output}]", "microbench", pytest.approx(medians[size], abs=1e-6)]

    def answer(kind, latency_us, *rows):
        latency_us = pytest.approx(latency_us, abs=1e-6)
        return {"kind": kind, "latency_us": latency_us, "run_ids": [run.summary["run_id"]], "rows": list(rows)}

    midway = (medians["16,64"] + medians["48,64"]) / 2
    assert answers == {
        "kernels": ["UserScaledRowSum", "UserSoftsign"],
        "exact": answer("exact", medians["40,8"], row("40,8", "40,1")),
        "between": answer("interpolated", midway, row("16,64", "16,64"), row("48,64", "48,64")),
        "beyond": "not measured",
        "malformed": "malformed",
        "collective": "NotMeasured",
    }
