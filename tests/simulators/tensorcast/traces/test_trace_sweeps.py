import pytest
import yaml
from made_up import A3
from simulated import asked, attention, dense_model, event, experts, quantised_layer, t, unfused_norm, write

from opledger.core.errors import InputError
from opledger.simulators.tensorcast.traces import resized


def model(requests, length, context):
    tokens = requests * length
    return [*dense_model(requests, length, context), *quantised_layer(tokens), *unfused_norm(tokens)]


@pytest.mark.parametrize(
    ("written", "tokens", "context", "wanted"),
    [
        ((4, 1, 500), 9, 2000, (9, 1, 2000)),
        ((4, 1, 500), 1, None, (1, 1, 500)),
        ((1, 1, 500), 7, None, (7, 1, 500)),
        ((4, 1, 500), None, 127, (4, 1, 127)),
        ((2, 20, 0), 300, 64, (2, 150, 64)),
        ((1, 64, 0), 100, None, (1, 100, 0)),
        ((1, 192, 0), 256, None, (1, 256, 0)),
        ((2, 1, 9), 4, None, (4, 1, 9)),
    ],
    ids=[
        "decode",
        "to one request",
        "from one request",
        "context alone",
        "prefill",
        "tokens like the head's size",
        "tokens like the width",
        "tokens like the heads",
    ],
)
def test_a_resized_trace_needs_the_cases_of_one_written_at_that_size(planner, written, tokens, context, wanted):
    swept = resized(planner.trace(model(*written)), tokens, context)
    assert asked(planner.demand(swept)) == asked(planner.demand(model(*wanted)))


def test_the_context_of_a_model_with_experts_can_be_swept(planner):
    swept = resized(planner.trace([*dense_model(4, 1, 9), *experts()]), None, 700)
    assert asked(planner.demand(swept)) == asked(planner.demand([*dense_model(4, 1, 700), *experts()]))


@pytest.mark.parametrize(
    ("events", "tokens", "words"),
    [
        ([*dense_model(4, 1, 9), *experts()], 8, "not known how tensor_cast.moe_gating"),
        (dense_model(3, 20, 0), 100, "do not divide among its 3 requests"),
        (dense_model(4, 1, 9), 10**9, "more than the limit"),
        ([attention(4, 1, 9), attention(4, 1, 10)], 8, "equally long requests"),
        (unfused_norm(4), 8, "needs attention"),
        ([attention(4, 1, 9), event("aten.mul.Tensor", [t(1, 4, 4, 64)] * 2)], 8, "before or after its heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sweep_that_would_be_a_guess_is_refused(planner, events, tokens, words):
    with pytest.raises(InputError, match=f"{words}.*write a trace at that size"):
        resized(planner.trace(events), tokens, None)


def test_a_suite_sweeps_a_trace_beside_it_over_every_pair_of_sizes(opledger, tmp_path):
    (tmp_path / "suites").mkdir()
    write(tmp_path / "suites/decode.json", dense_model(4, 1, 500))
    suite = {"traces": [{"trace": "decode.json", "tokens": [8, 128], "contexts": [0, 1000]}]}
    (tmp_path / "suites/sweep.yaml").write_text(yaml.safe_dump(suite))
    cases = opledger("plan", "--stack", A3, "--suite", "suites/sweep.yaml", "--json").json["cases"]
    batches = {
        (case["attrs"]["batch_size"], case["attrs"]["avg_seq_len"]) for case in cases if "batch_size" in case["attrs"]
    }
    assert batches == {(8, 1), (8, 1001), (128, 1), (128, 1001)}
