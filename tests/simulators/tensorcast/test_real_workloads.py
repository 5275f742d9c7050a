"""Models' databases, put to TensorCast itself: whole steps, its optimiser, and every batch of attention."""

import json
import random
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from exported import Measured
from made_up import A3_CALIBRATED, CPU, made_up_us, record, timed
from models import model
from runs import COMMAND, PATIENT
from simulated import CATALOGUE, attention, dense_model, latent_attention, write

from opledger.core.case import Case
from opledger.core.workload import Layout, Point
from opledger.simulators.common.points import reference_points
from opledger.simulators.tensorcast.lookup.tables import Tables
from opledger.simulators.tensorcast.mapping.rules.user import save_answers_ranges
from opledger.simulators.tensorcast.process.simulator import Simulator
from opledger.simulators.tensorcast.traces import cases_of, read_trace
from opledger.simulators.tensorcast.workloads.audit import answers_to
from opledger.simulators.tensorcast.workloads.prediction import predictions
from opledger.storage.location import store_at
from opledger.storage.workloads import reference_steps
from opledger.tasks.cluster.survey import assumed_shape
from opledger.tasks.planning.models import ModelChoice
from opledger.tasks.planning.plan import make_plan
from opledger.tasks.publishing.publish import publish
from opledger.tasks.running.request import Request
from opledger.tasks.validating import predicted_models

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("in_simulator")]

STEPS = Path(__file__).parents[3] / "benchmarks/tensorcast_steps.py"


def database_of(directory, cases, stack=CPU, ranges=True):
    store = store_at(directory / "store")
    record(store, stack, *(timed(case, made_up_us(case)) for case in cases))
    if ranges:
        save_answers_ranges(store.rules(stack))
    publish(store)
    return store.database / str(stack)


def cases_in(directory, events, mapping):
    calls = read_trace(write(directory / "trace.json", events)).calls
    return [(call, cases_of(call, mapping, CATALOGUE, "cpu", (2,))) for call in calls]


def worst_error(directory, opledger, measured, asked, ranges=True):
    """The largest error of the real reader's answers to `asked`, from made-up times for `measured`."""
    mapping = opledger("mapping", "--stack", CPU, "--json").json
    rows = {case for _, own in cases_in(directory, measured, mapping) for case in own}
    calls, needs = zip(*(each for each in cases_in(directory, asked, mapping) if each[1]), strict=True)
    answers = answers_to(Simulator.find(), Tables(database_of(directory, rows, ranges=ranges)), calls)
    pairs = zip(answers, needs, strict=True)
    return max((abs(answer["us"] / sum(map(made_up_us, own)) - 1), str(own), answer["source"]) for answer, own in pairs)


@pytest.mark.parametrize("step", [attention, latent_attention])
def test_every_batch_and_prompt_gets_its_own_attention_time(opledger, tmp_path, step):
    batches, lengths, draw = (1, 2, 4, 8, 16, 32, 64, 128), (512, 768, 1024), random.Random(0).randint
    measured = [step(batch, new, length) for batch in batches for length in lengths for new in (1, 2)]
    measured += [step(batch, length, 0) for batch in (1, 2, 4) for length in (16, 24, 32, 48, 64, 96, 128, 192)]
    asked = [
        step(batch, new, draw(512, 1024)) for batch in (*range(1, 35), 62, 63, 64, 65, 72, 127, 128) for new in (1, 2)
    ]
    asked += [step(batch, length, 0) for batch in (1, 3, 4) for length in (16, 17, 21, 31, 32, *range(62, 193, 13))]

    # The reader draws a straight line through a band of short prompts, whose time grows as a square.
    assert worst_error(tmp_path, opledger, measured, asked) < (0.04,)


def test_batch_16_and_batch_1_of_two_traces_get_their_own_times(opledger, tmp_path):
    steps = [*dense_model(1, 1, 512), *dense_model(16, 1, 512)]
    assert worst_error(tmp_path, opledger, steps, steps, ranges=False) < (0.001,)


def test_fused_operators_interpolate_between_the_rows_of_two_traces(opledger, tmp_path):
    def fused(requests):
        names = ("add_rms_norm2", "swiglu", "reshape_and_cache", "apply_rope", "index", "attention")
        return [event for event in dense_model(requests, 1, 512) if event["name"].split(".")[1] in names]

    assert worst_error(tmp_path, opledger, [*fused(5), *fused(16)], [*fused(7), *fused(11)], ranges=False) < (0.001,)


@pytest.mark.parametrize(
    ("kind", "stack", "options"),
    [
        ("moe", CPU, "--tp 2"),
        ("mla", CPU, "--tp 1 --dp 2"),
        ("mla", A3_CALIBRATED, "--tp 2 --ep 2 --quantization w8a8 --mtp 1"),
    ],
)
def test_a_models_opening_leaves_the_real_reader_nothing_to_guess(opledger, tmp_path, kind, stack, options):
    workload = ("--model", model(tmp_path, kind), "--batch", "1-20", "--context", "100-700", *options.split())
    plan = opledger("plan", "--stack", stack, *workload, "--json").json
    cases = [Case.from_json(case | {"attrs": json.dumps(case["attrs"])}) for case in plan["cases"]]

    verified = opledger("verify", database_of(tmp_path, cases, stack), *workload, "--json").json

    assert plan["unsupported"] == []
    assert [finding for finding in verified["findings"] if finding["severity"] != "info"] == []
    assert verified["audit"]["guessed_share"] == 0 < verified["audit"]["interpolated_share"]


def test_the_real_reader_answers_from_a_sparse_table_as_the_chooser_expects(tmp_path):
    choice = ModelChoice([str(model(tmp_path))], {"tp": "2", "batch": "1-20", "context": "100-700"})
    request = Request(str(tmp_path / "empty"), stack=str(CPU), models=choice)
    plan, (loaded,) = (
        make_plan(request.workload, assumed_shape(request.target), request.store),
        predicted_models(request.workload),
    )
    draw, (aim,) = random.Random(0), plan.aims
    # Times that lie on no straight line, for the opening and for some sizes that pad to no others.
    added = [each for each in plan.reserve if "avg_seq_len" in each.case.attrs or each.case.inputs[0].shape[0] == 256]
    measured = [each.case for each in (*plan.cases, *draw.sample(added, len(added) // 3))]
    times = {case.id: made_up_us(case) ** 0.8 for case in measured}
    record(store := store_at(tmp_path / "store"), CPU, *(timed(case, times[case.id]) for case in measured))
    save_answers_ranges(store.rules(CPU))
    publish(store)
    points = [Point("decode", batch, 333) for batch in (2, 3, 16, 19)] + [Point("prefill", 3, 200)]

    traces = [step.trace for step in loaded.steps([Layout(2)], points)]
    real = predictions(Simulator.find(), Tables(store.database / str(CPU)), traces)

    def expected_us(point):
        (steps,) = (each for each in aim.model.steps if each.prefill == (point.phase == "prefill"))
        for term in steps.terms:
            curve, size = aim.model.curves[term.curve], term.size(point.batch, point.context, steps.prefill)
            batch = point.batch if term.follows == "context" else 1
            yield term.calls * curve.answers(curve.known(times), batch, [round(size)]).item()

    assert [each.guessed for each in real] == [[]] * len(points)
    assert [each.us for each in real] == pytest.approx([sum(expected_us(point)) for point in points], rel=0.01)


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_a_reference_step_adds_up_to_the_real_readers_step(tmp_path, kind):
    sizes = {"tp": "2", "batch": "1-20", "context": "100-700"}
    (cluster := Measured(tmp_path)).model("tensorcast", kind, **sizes)
    store = store_at(cluster.store)
    request = Request(str(cluster.store), stack=str(CPU), models=ModelChoice([str(tmp_path / kind)], sizes))
    (loaded,), times = predicted_models(request.workload), cluster.ledger().set_index("case_id").median_us
    simulated = loaded.steps(loaded.layouts_on("", 2).simulated, reference_points(loaded.workload))

    real = predictions(Simulator.find(), Tables(store.database / str(CPU)), [step.trace for step in simulated])

    sums = [
        sum(each.launches * times[each.case.id] for each in step.calls) for step in reference_steps.read(store, CPU)
    ]
    assert sums == pytest.approx([each.us for each in real], rel=0.02)


def test_one_command_gives_a_database_from_which_the_optimiser_prices_every_candidate(in_simulator, prefect, tmp_path):
    config = {"clusters": {"test": {"device": "cpu"}}, "measure": PATIENT, "history": {"check": False}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (model(tmp_path) / "config.json").chmod(0o664)
    command = [*COMMAND, "run", "--config", "config.yaml", "--model", "dense", "--tp", "1,2", "--batch", "1-20"]
    ended = subprocess.run([*command, "--context", "128-256", "--json"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    run = json.loads(ended.stdout)

    _, _, *arguments = shlex.split(*run["optimiser"])
    optimised = in_simulator(tmp_path, STEPS, "optimiser", "lookups.jsonl", *arguments, "--jobs", "2")

    assert optimised.returncode == 0, optimised.stderr
    assert "TP=2" in optimised.stdout
    sources = {json.loads(line)["source"] for line in (tmp_path / "lookups.jsonl").read_text().splitlines()}
    assert sources == {"measured", "interpolated"}
    assert run["audit"]["guessed_share"] == 0
    assert run["step_error"]["dense"]["measured_cases"] < run["step_error"]["dense"]["grid_cases"]
