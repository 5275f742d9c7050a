"""Graph launch, the distributions of work, and a collective's time without its waiting."""

import pytest
import torch
from made_up import case
from simulated import CATALOGUE

from opledger.collectors.launch.attempt import Attempt
from opledger.collectors.operators import Maker
from opledger.collectors.worker.trial import NotCaptured, WrongResult, checked, checked_call, made_inputs
from opledger.core.collective import Collective
from opledger.core.errors import InputError
from opledger.tasks.checking.attempts import Limits, judge
from opledger.tasks.config import Configuration
from opledger.tasks.planning.plan import PlannedCase

ATTENTION = "FusedInferAttentionScore"


def on_host(tensor, spec):
    return tensor


def test_ranks_that_take_turns_to_wait_publish_the_transfer_and_keep_their_own_medians():
    planned = PlannedCase(Collective("all_reduce", "bf16", 1024, 2, 0).case, ranks=(0, 1))
    attempt = Attempt(planned.case.id, "ok", rank_samples_us=[[10, 90] * 4, [90, 10] * 4])

    row = judge(planned, [attempt], Limits(1, 1, None, 0))

    assert (row.statistics.median_us, row.rank_median_us) == (10, (50, 50))


@pytest.mark.parametrize(
    ("engine", "launch", "kind", "expected"),
    [
        (None, None, "cuda", "eager"),
        ("vllm", None, "cuda", "graph"),
        ("vllm", None, "npu", "graph"),
        ("vllm", None, "cpu", "eager"),
        ("vLLM", "Eager", "cuda", "eager"),
        (None, "graph", "npu", "graph"),
    ],
)
def test_graph_launch_is_the_default_where_the_engines_is(engine, launch, kind, expected):
    launching = Configuration.load(None).targets[0].with_engine(engine, launch).launching(kind)
    assert [launching.parts(kernel)["launch"] for kernel in ("RmsNorm", "hcom_allReduce_")] == [expected, "eager"]


@pytest.mark.parametrize(
    ("engine", "kind", "cases", "expected"),
    [("vllm", "cpu", 200, 5), ("vllm", "cpu", 201, 1), ("vllm", "npu", 20, 1), (None, "cpu", 20, 1)],
)
def test_only_an_engines_small_plan_on_a_cpu_is_repeated_unasked(engine, kind, cases, expected):
    assert Configuration.load(None).targets[0].with_engine(engine, None).repeats(kind, cases) == expected


def test_a_cpu_says_that_it_has_no_graphs():
    with pytest.raises(InputError, match="no graphs"):
        Configuration.load(None).targets[0].with_engine(None, "graph").launching("cpu")


def test_the_replay_is_checked_on_the_inputs_as_they_were_before_the_capture():
    operator, added = CATALOGUE["Add"], case("Add", "fp32[8]; fp32[8]")

    def trial(capture):
        tensors = made_inputs(operator, added, on_host)
        return checked(operator, added, tensors, lambda: tensors[0].add_(tensors[1]), capture)

    def faithful(call):
        call()
        return call

    assert trial(faithful)().shape == (8,)
    with pytest.raises(WrongResult):
        trial(lambda call: lambda: torch.zeros(8))


def test_a_call_that_cannot_be_captured_says_so():
    def refuse(call):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nMore advice")

    with pytest.raises(NotCaptured, match=r"cannot be captured in a graph: .* is capturing$"):
        checked_call(CATALOGUE["Add"], case("Add", "fp32[8]; fp32[8]"), on_host, False, capture=refuse)


def test_uneven_lengths_keep_their_mean_and_are_checked():
    even = case(ATTENTION, "bf16[5,4,32]; bf16[10,128,64]; bf16[10,128,64]", avg_seq_len=201)

    uneven = CATALOGUE[ATTENTION].distributed(even, "uneven")

    assert uneven.attrs["actual_seq_lengths_kv_values"] == [101, 151, 201, 251, 301]
    assert checked_call(CATALOGUE[ATTENTION], uneven, on_host, False)().shape == (5, 4, 32)


def test_a_prefill_has_nothing_cached_to_spread():
    prompts = case(ATTENTION, "bf16[80,4,32]; bf16[2,128,64]; bf16[2,128,64]", avg_seq_len=40, batch_size=2)
    assert CATALOGUE[ATTENTION].distributed(prompts, "uneven") == prompts


@pytest.mark.parametrize(("routing", "least", "most"), [("balanced", 1, 1), ("uniform", 1.01, 1.5), ("skewed", 3, 9)])
def test_the_routing_decides_how_much_more_the_busiest_expert_gets_than_the_idlest(routing, least, most):
    layer = case("FusedMoE", "bf16[256,32]; bf16[32,64]", experts=1, pool=8, top_k=2)
    operator = CATALOGUE["FusedMoE"]

    *_, logits = operator.inputs(operator.distributed(layer, routing), Maker(0, on_host))

    loads = logits.topk(2).indices.flatten().bincount()
    assert least <= loads.max() / loads.min() <= most
