"""What an engine changes in plans and databases, and the commands' refusals. No real vLLM is needed."""

import os
import sys

import psutil
import pytest
import yaml
from made_up import CPU, case, record, rows, timed
from models import model
from simulated import event, ids, t, write

from opledger.collectors.worker.locks import open_lock, try_lock
from opledger.core.collective import Collective
from opledger.core.stack import Stack
from opledger.core.workload import Layout, Point
from opledger.simulators.tensorcast.database.verify import verify
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.workloads.prediction import Prediction
from opledger.storage.location import store_at
from opledger.storage.workloads import validations
from opledger.tasks.comparing.engine_error import Comparison, results_of
from opledger.tasks.comparing.engine_steps import RealStep
from opledger.tasks.publishing.publish import publish

STACK = Stack.parse("CPU_test/vllm/vllm0.32.0_torch2.13.0")
ATTENTION = "FusedInferAttentionScore"
POINT = ("--batch", "2", "--context", "40", "--phase", "decode")


def embedding(tokens):
    return case("GatherV2", f"bf16[1000,64]; int64[{tokens}]")


def step(tokens, requests):
    return case("EngineStep", f"bf16[1000,64]; int64[{tokens}]", requests=requests)


def by_engine(each, us, **fields):
    return timed(each, us, implementation="vllm", **fields)


def mapping_of(store, stack=STACK):
    return yaml.safe_load((store.database / str(stack) / "op_mapping.yaml").read_text())


def test_overheads_are_added_at_publication_declared_and_kept_apart_in_the_ledger(tmp_path):
    store = store_at(tmp_path / "store")
    attention = case(ATTENTION, "bf16[2,4,64]; bf16[9,128,128]; bf16[9,128,128]", avg_seq_len=99)
    times = [(embedding(2), 5), (embedding(80), 7), (embedding(96), 9), (step(2, 2), 1000), (step(80, 2), 1500)]
    times += [(attention, 300), (case("EngineLayer", "int64[1]"), 40)]
    record(store, STACK, *(by_engine(each, us) for each, us in times))

    findings = publish(store).findings

    directory = store.database / str(STACK)
    assert [row["Average Duration(us)"] for row in rows(directory / "GatherV2.csv")] == ["9", "1507", "1005"]
    assert [
        (row["Average Duration(us)"], row["Engine Overhead(us)"]) for row in rows(directory / f"{ATTENTION}.csv")
    ] == [("340", "40")]
    assert [finding.check for finding in findings if finding.severity != "info"] == ["overhead"]
    assert set(mapping_of(store)["engine_overhead"]) == {"EngineStep", "EngineLayer"}
    assert mapping_of(store)["operator_mappings"]["tensor_cast.reshape_and_cache.default"] == {"zero_cost": True}
    assert [finding for finding in verify(directory) if finding.severity == "error"] == []


def test_a_graph_has_no_python_between_its_kernels_and_a_catalogue_row_no_overhead(tmp_path):
    store = store_at(tmp_path / "store")
    attention = case(ATTENTION, "bf16[2,4,64]; bf16[9,128,128]; bf16[9,128,128]", avg_seq_len=99)
    overheads = by_engine(case("EngineLayer", "int64[1]"), 40), by_engine(step(2, 2), 1000)
    record(store, STACK, by_engine(attention, 300, launch="graph"), timed(embedding(2), 5), *overheads)
    publish(store)

    tables = (rows(store.database / str(STACK) / f"{kernel}.csv") for kernel in (ATTENTION, "GatherV2"))
    assert [row["Average Duration(us)"] for (row,) in tables] == ["300", "5"]


def test_rows_that_lack_all_overhead_are_warned_of(tmp_path):
    store = store_at(tmp_path / "store")
    attention = case(ATTENTION, "bf16[2,4,64]; bf16[9,128,128]; bf16[9,128,128]", avg_seq_len=99)
    record(store, STACK, by_engine(attention, 300), by_engine(embedding(2), 5))
    lacking = [each.place.rpartition("/")[2] for each in publish(store).findings if each.check == "overhead"]
    assert lacking == [f"{ATTENTION}.csv", "GatherV2.csv"]


def test_an_engines_database_that_is_adopted_keeps_its_overheads_and_its_own_collectives(opledger, tmp_path):
    first, reduce = store_at(tmp_path / "first"), Collective("all_reduce", "bf16", 1024, 2, 0).case
    record(first, STACK, by_engine(embedding(2), 5), by_engine(step(2, 2), 1000), by_engine(reduce, 9, ranks=(0, 1)))
    publish(first)
    assert (opledger("import", first.database, "--stack", STACK).status, opledger("publish").status) == (0, 0)
    theirs, ours = mapping_of(first), mapping_of(store_at(tmp_path / "opledger-store"))
    assert all(ours[key] == theirs[key] for key in ("engine_overhead", "communication_data_ref"))


def test_a_dense_models_multiplications_are_measured_although_a_layer_of_experts_would_hold_them(opledger, tmp_path):
    trace = write(tmp_path / "t.json", [event("aten.mul.Tensor", [t(3, 64), t(3, 64)], t(3, 64))])
    plan = opledger("plan", "--trace", trace, "--stack", STACK, "--engine", "vllm", "--json")
    assert "Mul" in {each["kernel_type"] for each in plan.json["cases"]}


def test_an_engines_collectives_are_not_shared_with_another_stack_of_the_device(tmp_path):
    store, reduce = store_at(tmp_path / "store"), Collective("all_reduce", "bf16", 1024, 2, 0).case
    record(store, CPU, timed(reduce, 400, ranks=(0, 1)))
    record(store, STACK, by_engine(reduce, 9, ranks=(0, 1)))
    publish(store)

    tables = (store.database / str(each) / mapping_of(store, each)["communication_data_ref"] for each in (CPU, STACK))
    assert [float(rows(table / "hcom_allReduce_.csv")[0]["Duration(us)"]) for table in tables] == [400, 9]


def test_a_plan_has_a_steps_overhead_for_each_row_of_the_embedding(opledger, tensorcast, tmp_path):
    workload = ("--model", model(tmp_path), "--batch", "1-4", "--context", "100-200", "--stack", STACK, "--json")
    cases = opledger("plan", *workload, "--engine", "vllm").json["cases"]

    def tokens(kernel):
        return {
            int(each["input_shapes"].split(";")[1]): each["attrs"] for each in cases if each["kernel_type"] == kernel
        }

    assert tokens("EngineStep").keys() == tokens("GatherV2").keys()
    assert [tokens("EngineStep")[count]["requests"] for count in (1, 4, 128, 768)] == [1, 4, 1, 4]
    assert {"ReshapeAndCacheNdKernel", "EngineLayer"} & {each["kernel_type"] for each in cases} == {"EngineLayer"}
    assert not any(each["kernel_type"].startswith("Engine") for each in opledger("plan", *workload).json["cases"])


def test_the_simulators_calls_for_experts_become_one_layer_with_its_routing(opledger, tmp_path):
    tokens = [t(1, 64)] * 6
    calls = [
        event("moe_gating_top_k_softmax", [t(3, 16, dtype="float32"), 2], (t(3, 2, dtype="float32"), ids(3, 2))),
        event("init_routing_v2", [t(1, 3, 64), ids(3, 2)], t(6, 64)),
        event("grouped_matmul_swiglu", [tokens, [t(64, 96)] * 6, [None] * 6], t(6, 48)),
        event("grouped_matmul", [[t(1, 48)] * 6, [t(48, 64)] * 6, [None] * 6], t(6, 64)),
    ]
    plan = opledger(
        "plan", "--trace", write(tmp_path / "t.json", calls), "--stack", STACK, "--engine", "vllm", "--json"
    )

    (layer,) = (each for each in plan.json["cases"] if each["kernel_type"] != "EngineLayer")
    assert (layer["kernel_type"], layer["output_shapes"]) == ("FusedMoE", "3,64")
    assert layer["attrs"] == {"experts": 6, "pool": 16, "top_k": 2}


def comparison(predicted, guessed=()):
    profile = {"MatMulV2": 500, ATTENTION: 300, "EngineLayer": 50, "EngineStep": 140, "GatherV2": 10}
    real = RealStep("/somewhere/chat", Layout(), Point("decode", 2, 40), 1000, 0.02, 9, profile)
    return Comparison(real, Prediction(predicted, list(guessed)))


def test_a_miss_names_the_kernels_that_explain_it():
    missed = comparison({"MatMulV2": 490, ATTENTION: 750, "GatherV2": 150})

    (finding,) = missed.findings(0.1)

    assert (missed.ratio, finding.severity, list(missed.findings(0.4))) == (1.39, "error", [])
    assert f"most in {ATTENTION} (+40.0%), MatMulV2 (-1.0%), EngineStep and GatherV2 (+0.0%)" in finding.message


def test_a_prediction_that_lacks_an_operator_fails_however_close_it_comes():
    (finding,) = comparison({"MatMulV2": 1000}, ["aten.tanh.default"]).findings(0.1)
    assert (finding.severity, "aten.tanh.default" in finding.message) == ("error", True)


def test_the_error_is_stated_in_the_snapshot_and_the_report_until_and_after_more_is_measured(opledger, tmp_path):
    store = store_at(tmp_path / "opledger-store")
    record(store, STACK, by_engine(embedding(2), 5))
    publish(store)
    conditions = {"engine": "vllm 0.32.0", "launch": "eager", "tolerance": 0.1}
    results = results_of([comparison({"MatMulV2": 1234})], Tables(store.database / str(STACK)), conditions)
    validations.record(store, STACK, results, [])

    for measured_since in (False, True):
        publish(store)
        stated = mapping_of(store)["engine_validation"]["chat"]
        assert (stated["mean_error"], stated["measured_since"]) == (0.234, measured_since)
        assert opledger("report").status == 0
        page = (tmp_path / "report.html").read_text()
        assert ("23.4%" in page, "Predictions miss the real engine" in page, "somewhere" in page) == (True, True, False)
        assert ("The database has changed since" in page) == measured_since
        record(store, STACK, by_engine(embedding(4), 6))


@pytest.fixture
def with_vllm(tmp_path):
    """A function that installs a vLLM of some version which cannot start, and returns the options that use it."""

    def install(version):
        package = tmp_path / "site/vllm"
        package.mkdir(parents=True)
        starts = "import subprocess; subprocess.Popen(['sleep', '987654']); raise RuntimeError('no kernels were built')"
        (package / "__init__.py").write_text(
            f"__version__ = {version!r}\ndef __getattr__(name):\n    "
            + "\n    ".join(["if name != 'LLM': raise AttributeError(name)", starts])
        )
        (package / "platforms.py").write_text("class current_platform:\n    device_type = 'cpu'")
        cluster = {"device": "cpu", "python": sys.executable, "env": {"PYTHONPATH": str(package.parent)}}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"clusters": {"lab": cluster}}))
        return "--config", "config.yaml", "--engine", "vllm"

    return install


def test_an_untested_version_is_refused_with_the_way_to_try_it(opledger, with_vllm):
    options = with_vllm("0.99.1")
    refused = opledger("plan", *options)

    assert (refused.status, "vLLM 0.99.1" in refused.err) == (1, True)
    assert opledger("plan", *options, "--stack", refused.err.split()[-1]).status == 0


def test_an_interpreter_without_vllm_says_so(opledger):
    assert "vLLM is not installed" in " ".join(opledger("plan", "--engine", "vllm").err.split())


def test_an_engine_that_does_not_start_leaves_no_process_and_no_lock(opledger, with_vllm, tensorcast, tmp_path):
    options = with_vllm("0.32.0")
    stack = Stack.parse(opledger("plan", *options, "--json").json["stack"])
    store = store_at(tmp_path / "opledger-store")
    record(store, stack, by_engine(embedding(2), 5))
    publish(store)

    failed = opledger("validate", *options, "--model", model(tmp_path), *POINT)

    assert (failed.status, "no kernels were built" in " ".join(failed.err.split())) == (1, True)
    assert not any(each.info["cmdline"] == ["sleep", "987654"] for each in psutil.process_iter(["cmdline"]))
    with os.fdopen(open_lock(f"cpu{min(os.sched_getaffinity(0))}")) as lock:
        assert try_lock(lock.fileno())


def test_a_model_that_does_not_fit_is_refused_before_the_engine_starts(opledger, with_vllm, tensorcast, tmp_path):
    huge = model(tmp_path, num_hidden_layers=10**6)
    failed = opledger("validate", *with_vllm("0.32.0"), "--model", huge, "--batch", "4096", "--context", "4096")
    assert (failed.status, "GiB on each device" in " ".join(failed.err.split())) == (1, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--engine", "sglang"), "it can be vllm"),
        (("--tolerance", "nan"), "is not a fraction"),
        (("--launch", "lazy"), "it can be eager or graph"),
        (("--engine", "vllm"), "name one with --model"),
        (("--model", "dense"), "give --engine vllm"),
        (("--engine", "vllm", "--trace", "t.json"), "without an engine"),
    ],
)
def test_wrong_usage_gets_one_sentence(opledger, tensorcast, tmp_path, options, words):
    model(tmp_path)
    refused = opledger("validate", *options)
    assert (refused.status, words in " ".join(refused.err.split())) == (2, True)
