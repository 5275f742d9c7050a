"""`--model` on `plan`, `run` and `verify`, with a stand-in for the simulator."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from made_up import CPU, record, timed
from models import model
from runs import PATIENT
from simulated import CATALOGUE, Planner, attention, event, mm, t, write

from opledger.core.case import Case
from opledger.simulators.tensorcast.process.simulator import Simulator
from opledger.simulators.tensorcast.traces import read_trace
from opledger.simulators.tensorcast.workloads.audit import audit
from opledger.storage.location import store_at
from opledger.tasks.nightly.setup import Setup, audit_collection
from opledger.tasks.nightly.summary import Collection
from opledger.tasks.publishing.publish import publish

STACK = ("--stack", CPU)
SMALL = ("--batch", "1-8", "--context", "128-256")


@pytest.fixture
def dense(tmp_path):
    return model(tmp_path)


def cases(plan, kernel):
    return [case for case in plan.json["cases"] if case["kernel_type"] == kernel]


def tokens(plan, shape):
    products = (case["input_shapes"].split(";") for case in cases(plan, "MatMulV2"))
    return sorted(int(x.split(",")[0]) for x, weight in products if weight == shape)


def test_a_plan_covers_every_size_of_the_ranges_and_those_that_its_rows_would_pad_to(opledger, tensorcast, dense):
    plan = opledger("plan", "--model", dense, *STACK, *SMALL, "--tp", "1,2", "--step-error", "0", "--json")

    sizes = {
        (case["attrs"]["batch_size"], case["attrs"]["avg_seq_len"]) for case in cases(plan, "FusedInferAttentionScore")
    }
    decodes = {(batch, length + 1) for batch in (1, 2, 3, 4, 6, 8) for length in (128, 192, 256)}
    assert sizes == decodes | {(batch, length) for batch in (1, 2, 3, 4) for length in (128, 192, 256)}
    assert tokens(plan, "512,192") == [1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
    assert max(case["attrs"]["message_bytes"] for case in cases(plan, "hcom_allReduce_")) == 1024 * 192 * 2
    assert (plan.status, plan.json["unsupported"]) == (0, [])
    assert sum(case["share"] for case in plan.json["cases"]) + plan.json["free_share"] == pytest.approx(1)

    opening = opledger("plan", "--model", dense, *STACK, *SMALL, "--tp", "1,2", "--json")

    attrs = (case["attrs"] for case in cases(opening, "FusedInferAttentionScore"))
    corners = {(1, 129), (1, 257), (8, 129), (8, 257), (1, 128), (1, 256), (4, 128), (4, 256)}
    assert {(each["batch_size"], each["avg_seq_len"]) for each in attrs} == corners
    assert tokens(opening, "512,192") == [1, 16, 32, 64, 1024]
    assert len(opening.json["cases"]) + opening.json["refinement_candidates"] == len(plan.json["cases"])
    assert sum(case["share"] for case in opening.json["cases"]) + plan.json["free_share"] == pytest.approx(1)
    assert (
        {case["precision"] for case in cases(opening, "SwiGlu")}
        == {0.2}
        != {case["precision"] for case in plan.json["cases"]}
    )


def test_the_limit_on_batched_tokens_bounds_a_prefills_requests(opledger, tensorcast, dense):
    options = ("--phase", "Prefill", "--context", "128-512", "--max-batched-tokens", "1k", "--step-error=0", "--json")
    plan = opledger("plan", "--model", dense, *STACK, *options)

    most = {}
    for attrs in (case["attrs"] for case in cases(plan, "FusedInferAttentionScore")):
        most[attrs["avg_seq_len"]] = max(most.get(attrs["avg_seq_len"], 0), attrs["batch_size"])
    # Each length has the requests of the one before, which the prompts between the two can have.
    assert most == {128: 8, 192: 8, 256: 6, 384: 4, 512: 2}
    assert tokens(plan, "512,192")[-1] == 1024


def test_a_single_point_is_measured_as_it_is(opledger, tensorcast, dense):
    plan = opledger("plan", "--model", dense, *STACK, "--batch", "5", "--context", "300", "--phase", "decode", "--json")
    assert tokens(plan, "512,192") == [5, 16, 32, 64]


def test_the_enumeration_is_cached_by_model_layout_and_simulator_version(opledger, tensorcast, dense, tmp_path):
    def started(directory, tp):
        assert opledger("plan", "--model", directory, *STACK, *SMALL, "--tp", tp, "--phase", "decode").status == 0
        return tensorcast.jobs()

    assert started(dense, 1) == ["describe", "record"]
    assert started(model(tmp_path, name="copy"), 1) == []
    assert started(dense, 2) == ["record"]
    (tensorcast.checkout / "tensor_cast/new_pass.py").write_text("fuse = True")
    assert started(dense, 1) == ["describe", "record"]


def test_the_summary_says_what_is_measured_and_what_a_budget_leaves_out(opledger, tensorcast, dense, tmp_path):
    options = ("plan", "--model", dense, *STACK, *SMALL)
    norms = [Case.from_json(case | {"attrs": "{}"}) for case in cases(opledger(*options, "--json"), "RmsNorm")]
    record(
        store_at(tmp_path / "opledger-store"), CPU, *(timed(norm, 5, cache="cold", timing="clock") for norm in norms)
    )

    summary, report = opledger(*options, "--budget", "10s").out, opledger(*options, "--budget", "10s", "--json").json

    late = [case for case in report["cases"] if case["left_out"]]
    kept = [case["estimated_seconds"] for case in report["cases"] if not case["left_out"]]
    assert report["kernels"]["RmsNorm"]["cases"] == len(norms) > report["kernels"]["MatMulV2"]["measured"] == 0
    assert 9 < sum(kept) <= 10.1
    assert f"a budget of 10s would leave out {len(late)} cases" in summary
    assert "estimated device time" in summary
    assert len(summary.splitlines()) < 20


def test_a_layout_wider_than_the_cluster_is_listed_and_not_measured(opledger, tensorcast, dense):
    plan = opledger("plan", "--model", dense, *STACK, *SMALL, "--tp", "1,4", "--phase", "decode", "--json").json

    assert [(each["op"], each["reason"]) for each in plan["unsupported"]] == [
        (f"{dense} at TP 4", "needs 4 devices, and the cluster has 2")
    ]
    assert plan["layouts"] == {str(dense): [{"tp": 1, "dp": 1, "ep": 1, "mtp": 0}]}


@pytest.mark.parametrize(
    ("options", "layouts"),
    [
        ("--tp 1,2", [(1, 1, 1), (1, 2, 2), (2, 1, 1), (2, 1, 2)]),
        ("--ep 2", [(1, 2, 2)]),
        ("--dp 1,2 --ep 1", [(1, 1, 1), (1, 2, 1)]),
    ],
)
def test_a_model_with_experts_gets_the_optimisers_layouts(opledger, tensorcast, tmp_path, options, layouts):
    point = ("--batch", "2", "--context", "128", "--phase", "decode")
    plan = opledger("plan", "--model", model(tmp_path, "moe"), *STACK, *point, *options.split(), "--json")
    assert [(each["tp"], each["dp"], each["ep"]) for each in plan.json["layouts"][str(tmp_path / "moe")]] == layouts


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        ("--tp 3", {}, "TP 3 does not divide the 4 attention heads"),
        ("--tp 2", {"num_attention_heads": 6, "num_key_value_heads": 3}, "neither divides the 3 KV heads"),
        ("", {"model_type": "unheard_of"}, "cannot build the 'unheard_of' model"),
        ("", {"model_type": None}, "has no model_type"),
        ("", {"quantization_config": {"quant_method": "awq"}}, "quantised by awq"),
        ("--ep 2", {}, "has no experts"),
        ("--batch 32-1", {}, "--batch: the range 32-1 runs backwards"),
        ("--batch 1-999999", {}, "--batch: 1-999999 is outside 1 to 4096"),
        ("--step-error 3", {}, "--step-error: '3' is not a fraction from 0 to 1; write it like 0.25 or 25%"),
        ("--image 720", {}, "--image: '720' is not a height and a width"),
        ("--image 64x64", {}, "finds no vision tower"),
        ("--image 1024x1024", {"vision_config": {}}, "takes 1026 tokens, which a context includes"),
        ("--phase decoding", {}, "did you mean decode?"),
        ("--quantization int4", {}, "choose from none, w8a8"),
        ("--max-batched-tokens 1000", {}, "would split a prompt of 4096"),
    ],
)
def test_a_mistake_gets_one_sentence_before_anything_is_started(
    opledger, tensorcast, tmp_path, options, changes, cause
):
    result = opledger("run", "--model", model(tmp_path, **changes), *options.split())

    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert cause in result.err
    assert not (tmp_path / "opledger-store").exists()


def test_a_missing_or_unsupported_simulator_gets_one_sentence(opledger, tensorcast, dense, monkeypatch, tmp_path):
    def refusal(*options):
        result = opledger("run", *options or ("--model", dense))
        assert (result.status, len(result.err.splitlines())) == (2, 1)
        return result.err

    assert "a model is a directory with a config.json" in refusal("--model", tmp_path / "absent")
    assert "give --model too" in refusal("--tp", "2")
    tensorcast.install(torch="2.13.0+cpu")
    assert "on torch 2.8 to 2.10" in refusal()
    monkeypatch.setenv("OPLEDGER_TENSORCAST_PYTHON", "no-such-python")
    assert "there is no interpreter no-such-python" in refusal()
    monkeypatch.setenv("OPLEDGER_TENSORCAST", str(dense))
    assert "is not a checkout of msmodeling" in refusal()
    monkeypatch.delenv("OPLEDGER_TENSORCAST")
    assert "set OPLEDGER_TENSORCAST to a checkout" in refusal()


def test_a_cluster_cannot_name_a_workload_that_is_not_described(opledger, tmp_path):
    config = {"workloads": {"chat": {"model": "m"}}, "clusters": {"a": {"workloads": "chta"}}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    assert "there is no workload chta; did you mean chat?" in opledger("plan", "--config", "c.yaml").err


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ([attention(1, 1, 512), attention(16, 1, 512)], 0),
        ([mm(4, 64, 8), event("aten.mm", [t(4, 64, dtype="float32"), t(64, 8, dtype="float32")], t(4, 8))], 1),
    ],
)
def test_without_the_simulator_a_plan_fails_on_a_row_that_would_be_shadowed(opledger, tmp_path, events, status):
    plan = opledger("plan", *STACK, "--trace", write(tmp_path / "trace.json", events), "--json")
    assert (plan.status, [finding["check"] for finding in plan.json["findings"]]) == (status, ["shadowed"] * status)


def test_a_configured_workload_is_measured_audited_and_kept_fresh(opledger, prefect, tensorcast, monkeypatch, tmp_path):
    model(tmp_path / "a team's models")
    workload = {"model": "a team's models/dense", "batch": [1, 2], "context": 128, "phase": "decode"}
    simulator = {"path": tensorcast.checkout.name, "python": f"./{tensorcast.python.name}"}
    config = {"workloads": {"chat": workload}, "tensorcast": simulator, "clusters": {"lab": {"device": "cpu"}}}
    config |= {"measure": PATIENT | {"max_sampling_time": 0.01}, "history": {"check": False}}
    (tmp_path / "opledger.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.delenv("OPLEDGER_TENSORCAST")
    monkeypatch.delenv("OPLEDGER_TENSORCAST_PYTHON")
    tensorcast.answers(swiglu=("roofline", 0))

    run = opledger("run", "--config", "opledger.yaml", "--json")

    (guess,) = (finding for finding in run.json["findings"] if finding["check"] == "guessed")
    assert (run.status, guess["severity"], guess["place"]) == (0, "warning", "tensor_cast.swiglu.default")
    assert run.json["audit"]["guessed_share"] == pytest.approx(1 / 13)
    manifest = json.loads((tmp_path / "opledger-store/runs" / run.json["run_id"] / "manifest.json").read_text())
    assert manifest["audit"] == run.json["audit"]
    _, python, script, copied, *arguments = shlex.split(*run.json["optimiser"])
    assert (python, Path(copied, "config.json").is_file()) == (str(tensorcast.python), True)
    assert f"NAME, GRID = {run.json['stack'].split('/')[0]!r}, [2]" in Path(script).read_text()
    assert Path(arguments[arguments.index("--profiling-database-path") + 1]).samefile(run.json["database"])
    again = opledger("plan", "--config", "opledger.yaml", "--model", "chat", "--json")
    assert {case["state"] for case in again.json["cases"]} == {"measured"}

    # No attention takes an hour, so this is another row's time.
    tensorcast.answers(attention=("measured", 3.6e9))
    verified = opledger("verify", run.json["database"], "--config", "opledger.yaml", "--model", "chat", "--json")
    night = Collection("lab", run.json["stack"], runs=(run.json["run_id"],))
    audited = audit_collection(Setup.load(tmp_path / "opledger.yaml"), store_at(tmp_path / "opledger-store"), night)

    wrong = [(each["check"], each["place"]) for each in verified.json["findings"] if each["severity"] == "error"]
    assert (verified.status, wrong) == (1, [("wrong-row", "tensor_cast.attention.default")])
    assert audited.fault.startswith("tensor_cast.attention.default: ")


def test_an_answer_is_held_against_the_ledger_and_not_against_a_table_that_has_strayed_from_it(tensorcast, tmp_path):
    step = write(tmp_path / "trace.json", [attention(16, 1, 512)])
    (asked,) = Planner(tmp_path).cases(attention(16, 1, 512))
    store = store_at(tmp_path / "store")
    record(store, CPU, timed(asked, 100))
    publish(store)
    tensorcast.answers(attention=("measured", 100))

    def faults(*ledger):
        result = audit(Simulator.find(), store.database / str(CPU), [read_trace(step)], CATALOGUE, ledger)
        return [finding.check for finding in result.findings]

    assert (faults(), faults((asked, 100)), faults((asked, 1600))) == ([], [], ["wrong-row"])


def test_a_damaged_cache_is_named_and_mended_by_the_next_command(opledger, tensorcast, tmp_path):
    command = (
        "plan",
        "--stack",
        CPU,
        "--model",
        model(tmp_path),
        "--batch",
        "1",
        "--context",
        "64",
        "--phase",
        "decode",
    )
    for pattern in ("described.json", "*.gz"):
        assert opledger(*command).status == 0
        next((tmp_path / "cache").rglob(pattern)).write_text("")
        assert "run the command again" in opledger(*command).err
    assert opledger(*command).status == 0
