"""The calls of today's model families: the cases that they become, and the copies that answer them."""

from collections import Counter

import pytest
from made_up import CPU, case
from simulated import CATALOGUE, attention, event, host, ids, t

from opledger.core.workload import Layout, ModelWorkload, Sizes
from opledger.simulators.tensorcast.mapping.generate import ObservedKernels, kernels_of, mapping_for
from opledger.simulators.tensorcast.process.model import Step
from opledger.simulators.tensorcast.respelling.plan import respelling_of
from opledger.simulators.tensorcast.traces import cases_of
from opledger.simulators.tensorcast.workloads.points import listed_points, probes
from opledger.simulators.tensorcast.workloads.ranges import demand_over
from opledger.simulators.tensorcast.workloads.shadows import shadow_findings

LAYER = {"key_heads": 2, "value_heads": 4, "key_dim": 32, "value_dim": 32}


def fp32(*shape):
    return t(*shape, dtype="float32")


def rule(name, *tokens):
    return event(f"linear_attn_{name}_gated_delta_rule", [*[t(*tokens, 4, 32)] * 3, t(*tokens, 4), fp32(*tokens, 4)])


def gating(*tokens):
    return event("linear_attn_fused_gdn_gating", [*[t(*tokens, 1, 32)] * 2, *[t(*tokens, 2)] * 2, t(4), t(4), 2])


def layer(first, tokens=3):
    return event("linear_attention", [t(1, tokens, 64), None, host([*range(first, first + tokens)]), 2, 4, 32, 32, 4])


def hash_gate(own, tokens):
    return event("moe_gating_top_k_hash", [fp32(own, 8), 2, True, 1.5, ids(1, tokens), t(1000, 2, dtype="int32")])


def compressor(ratio, blocks, dim=512):
    return event(
        "compressor", [t(1, 5, 64), t(blocks, 128, dim), ratio, dim, 64, False, host([701] * 5), host([1] * 5)]
    )


def sparse_layer(blocks, keys, *compressing, ranks=1):
    """A layer of DeepSeek-V4 as the simulator decodes five requests at a context of 700."""
    cache = t(blocks, 128, 512)
    return [
        event("scatter_nd_update_mla", [t(1, 5, 512), cache, ids(5), 5, host([701] * 5)]),
        *compressing,
        event(
            "sparse_attn_sharedkv", [t(1, 5, 8, 512), cache, fp32(8 * ranks), t(1, 5, keys, dtype="int32"), 0.04, 512]
        ),
    ]


def as_read(shapes):
    """The reader drops one leading 1."""
    return [shape[1:] if len(shape) > 1 and shape[0] == 1 else shape for shape in shapes]


def respelled(tmp_path, cases, ranges=True):
    """The published mapping's entries, and the input shapes of each table's copies."""
    by_kernel = {each.kernel_type: [own for own in cases if own.kernel_type == each.kernel_type] for each in cases}
    plan = respelling_of(mapping_for(CPU, tmp_path, ranges=ranges), by_kernel)
    shapes = {
        each.table: {tuple(spec.shape for spec in copy.inputs) for copy in each.spelled(by_kernel)}
        for each in plan.spellings
    }
    return plan.mapping["operator_mappings"], shapes


@pytest.mark.parametrize(
    ("call", "kernel", "first"),
    [
        (rule("chunk", 1, 70), "ChunkGatedDeltaRule", (70, 4, 32)),
        (rule("recurrent", 5, 1), "RecurrentGatedDeltaRule", (5, 4, 32)),
        (gating(1, 70), "FusedGdnGating", (70, 1, 32)),
        (gating(5, 1), "FusedGdnGating", (5, 1, 32)),
        (event("linear_attn_causal_conv", [t(1, 256, 70), 4]), "CausalConv1dPrefill", (70, 256)),
        (event("linear_attn_causal_conv_update", [t(5, 256, 1), 4]), "CausalConv1dUpdate", (5, 256)),
        (layer(0), "GatedDeltaNetPrefill", (3, 64)),
        (event("aten.convolution", [t(20, 3, 2, 4, 4), t(8, 3, 2, 4, 4), t(8)]), "Conv3D", (20, 3, 2, 4, 4)),
        (event("apply_rope_inplace", [*[t(1, 5, 512)] * 3, True, False, 64]), "InplacePartialRotaryMul", (5, 512)),
        (event("hc_post", [t(1, 64), t(1, 1, 4, 64), fp32(1, 1, 4), fp32(1, 1, 4, 4), 4]), "HcPost", (1, 64)),
        (event("hc_post", [t(1, 5, 64), t(5, 4, 64), fp32(1, 5, 4), fp32(1, 5, 4, 4), 4]), "HcPost", (5, 64)),
        (hash_gate(11, 21), "MoeGatingTopKHash", (11, 8)),
        (sparse_layer(5, 128)[0], "ScatterNdUpdateV2", (1, 128, 512)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_becomes_its_kernels_case_and_a_copy_of_that_has_the_calls_shape(planner, tmp_path, call, kernel, first):
    (asked,), (own,) = planner.trace([call]).calls, planner.cases(call)
    entries, copies = respelled(tmp_path, [own], ranges=False)

    entry = entries[asked.op]
    table = entry.get("alternate_kernel_types", [entry["kernel_type"]])[-1]
    assert (own.kernel_type, own.inputs[0].shape) == (kernel, first)
    assert as_read(spec.shape for spec in asked.inputs[: entry.get("tc_input_count")]) in map(as_read, copies[table])


@pytest.mark.parametrize(
    ("requests", "length", "context", "phase"),
    [
        (48, 1, 700, "Decode"),
        (8, 6, 700, "Decode"),
        (1, 48, 700, "Prefill"),
        (2, 24, 700, "Prefill"),
        (8, 6, 0, "Prefill"),
    ],
)
def test_a_whole_layer_takes_its_phase_from_the_steps_full_attention(
    planner, tmp_path, requests, length, context, phase
):
    call, _ = planner.trace([layer(context, 48), attention(requests, length, context)]).calls
    (own,) = cases_of(call, *planner.arguments(CPU))
    assert (own.kernel_type, own.inputs[0].shape) == (f"GatedDeltaNet{phase}", (48, 64))
    assert respelled(tmp_path, [own], ranges=False)[1] == {"respelled_linear_attention": {((1, 48, 64),)}}


def test_what_the_profiler_saw_neither_joins_the_phases_nor_changes_the_cases(planner):
    ran = dict.fromkeys(("CausalConv1dPrefill", "CausalConv1dUpdate"), "CausalConv1d") | {"ChunkGatedDeltaRule": "FwdO"}
    mapping = mapping_for(CPU, evidence=ObservedKernels(launched={own: Counter([ran[own]]) for own in ran}))
    convolutions = (event(f"linear_attn_causal_conv{end}", [t(1, 256, 1), 4]) for end in ("", "_update"))
    events = [*convolutions, rule("chunk", 1, 70)]
    for each, call in zip(events, planner.trace(events).calls, strict=True):
        assert "CausalConv1d" not in kernels_of(mapping["operator_mappings"][call.op])
        assert cases_of(call, mapping, *planner.arguments(CPU)[1:]) == list(planner.cases(each))


def test_sparse_attention_takes_its_ratio_and_lengths_from_its_layer(planner, tmp_path):
    indexer = [t(1, 5, 8, 128), t(1, 5, 8), t(7, 128, 128), 32, 1, host([701] * 5), host([1] * 5)]
    indexed = compressor(4, 7, dim=128), event("quant_lightning_indexer", indexer), compressor(4, 12)
    trace = planner.trace(
        [*sparse_layer(5, 128), *sparse_layer(12, 160, *indexed), *sparse_layer(6, 133, compressor(128, 6))]
    )
    calls = [call for call in trace.calls if call.name != "scatter_nd_update_mla"]
    cases = [cases_of(call, *planner.arguments(CPU))[0] for call in calls]

    attending = [each.attrs for each in cases if each.kernel_type == "SparseAttnSharedkv"]
    assert [(each["cmp_ratio"], each["window"], each.get("topk"), each["avg_seq_len"]) for each in attending] == [
        (1, 128, None, 701),
        (4, 128, 32, 701),
        (128, 128, None, 701),
    ]
    copies = respelled(tmp_path, cases)[1]
    for call in calls:
        lengths = [(5,)] * 2 * (call.name != "sparse_attn_sharedkv")
        assert (*(spec.shape for spec in call.inputs), *lengths) in copies[f"respelled_{call.name}"]


def test_sparse_attention_answers_a_rank_that_is_passed_the_sinks_of_all_heads(planner, tmp_path):
    _, call = planner.trace(sparse_layer(5, 128, ranks=4)).calls
    copies = respelled(tmp_path, cases_of(call, *planner.arguments(CPU)))[1]
    assert tuple(spec.shape for spec in call.inputs) in copies["respelled_sparse_attn_sharedkv"]


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_the_indexer_is_measured_with_all_heads_and_answers_for_a_ranks_share(planner, tmp_path, ranks):
    tensors = [t(1, 5, 64 // ranks, 128), t(1, 5, 64 // ranks), t(7, 128, 128)]
    (own,) = planner.cases(event("quant_lightning_indexer", [*tensors, 32, ranks, host([701] * 5), host([1] * 5)]))
    assert (own.inputs[0].shape, CATALOGUE[own.kernel_type].ascend_limit(own)) == ((5, 64, 128), "")
    asked = ((1, 5, 64 // ranks, 128), (1, 5, 64 // ranks), (7, 128, 128), (5,), (5,))
    assert asked in respelled(tmp_path, [own])[1]["respelled_quant_lightning_indexer"]


@pytest.mark.parametrize(
    ("batch", "context", "tokens"),
    [("1,8", "700", [1, 8, 700, 1400]), ("1-8", "700", []), ("8", "700,800", []), ("64", "20", [])],
)
def test_each_step_of_one_context_and_listed_batches_gets_its_compressor(planner, tmp_path, batch, context, tokens):
    sizes = [Sizes.parse(text, 0, 999) for text in ("1", "0", batch, context)]
    workload = ModelWorkload("v4", tmp_path, sizes[0], None, None, *sizes[1:], ("decode", "prefill"), None, 1400)

    def step(point):
        new = point.new_tokens(Layout())
        lengths = host([point.context + (point.phase == "decode")] * point.batch), host([new] * point.batch)
        call = event("compressor", [t(1, point.batch * new, 64), t(9, 128, 512), 4, 512, 64, False, *lengths])
        return Step(Layout(), point, planner.trace([call]))

    probed = [(probe, step(probe.point)) for probe in probes(workload, Layout(), 0)]
    demand, _ = demand_over(workload, probed, list(map(step, listed_points(workload))), *planner.arguments(CPU))
    assert sorted(need.case.inputs[0].shape[0] for need in demand.needs) == tokens
    assert [each.state for each in demand.unsupported] == ["unreadable"] * (not tokens)
    assert sum(each.share for each in (*demand.needs, *demand.unsupported)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("events", "state", "words"),
    [
        ([event("attention", [t(20, 96), *[t(1, 20, 4, 24)] * 2, *[None] * 5])], "unreadable", "sequence lengths"),
        ([event("aten.linspace", [0, 7, 20], fp32(20))], "unreadable", "takes none"),
        ([*sparse_layer(5, 133, compressor(4, 5), compressor(128, 5))], "unreadable", "two ratios have equal caches"),
        (sparse_layer(5, 128)[1:], "unsupported", "lacks the cache write"),
        ([layer(700)], "unsupported", "lacks the full attention"),
        ([event("linear_attn_causal_conv", [t(256, 70), 4])], "unsupported", "should have 3 axes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_reader_cannot_look_up_is_told_from_what_is_unsupported(planner, events, state, words):
    (refused,) = planner.demand(events).unsupported
    assert (refused.state, words in refused.reason) == (state, True)


def test_a_vision_tower_lies_between_the_prompts_embedding_and_their_next_call(planner):
    embedding = event("aten.embedding", [t(1000, 64), ids(1, 90)], t(1, 90, 64))
    tower = [event("aten.cos", [fp32(20)]), event("aten.convolution", [t(20, 3, 2, 4, 4), t(8, 3, 2, 4, 4)])]
    text = [event("rms_norm", [t(1, 90, 64), t(64)]), attention(1, 90, 0)]

    assert [call.in_tower for call in planner.trace([embedding, *tower, *text]).calls] == [0, 1, 1, 0, 0]
    assert not any(call.in_tower for call in planner.trace([embedding, tower[0], *text]).calls)


@pytest.mark.parametrize(("decoded", "errors"), [(32, []), (512, ["shadowed"] * 2)])
def test_a_whole_layers_phases_share_a_table_only_while_every_decode_has_fewer_tokens(tmp_path, decoded, errors):
    cases = [case("GatedDeltaNetDecode", f"bf16[{decoded},64]", **LAYER)]
    cases += (case("GatedDeltaNetPrefill", f"bf16[{tokens},64]", **LAYER) for tokens in (256, 1024))
    findings = shadow_findings(cases, (), (), mapping_for(CPU, tmp_path, ranges=True), CATALOGUE)
    assert [each.check for each in findings] == errors


@pytest.mark.parametrize(
    ("kernel", "curves", "copied"),
    [
        ("RmsNorm", ["bf16[{0},8,128]; bf16[128]", "bf16[{0},16,128]; bf16[128]"], True),
        ("RmsNorm", ["bf16[{0},2,128]; bf16[128]", "bf16[{0},4,128]; bf16[128]"], False),
        ("Mul", ["fp32[{0},128]; fp32[{0},1]", "fp32[{0},128]; fp32[128]"], True),
        ("Mul", ["fp32[{0},128]; fp32[{0},128]", "bf16[{0},128]; bf16[{0},128]"], True),
        ("Add", ["bf16[{0},128]; bf16[{0},128]", "bf16[{0},256]; bf16[{0},256]"], False),
    ],
)
def test_a_table_is_sent_to_copies_only_if_the_exact_look_up_would_mix_up_its_curves(tmp_path, kernel, curves, copied):
    cases = [case(kernel, curve.format(tokens)) for curve in curves for tokens in (3, 48)]
    assert bool(respelled(tmp_path, cases)[1]) == copied
    assert not respelled(tmp_path, cases, ranges=False)[1]
