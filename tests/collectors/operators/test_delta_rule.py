"""The delta rule's calls for Ascend, against stand-ins with the signatures of vllm-ascend's releases."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from operator_samples import CATALOGUE, case, rule_inputs

from opledger.collectors.operators import Maker

CONVOLUTION, GATING, RECURRENT = "npu_causal_conv1d_custom", "npu_fused_gdn_gating", "npu_recurrent_gated_delta_rule"


def convolution_schema(release):
    output, kind = "Tensor output, " * (release >= 20), "Tensor?" if release >= 23 else "int[]"
    lists = ", ".join(f"{kind} {name}" for name in ("starts", "lines", "initial", "accepted"))
    tensors = f"{output}Tensor x, Tensor weight, Tensor state, Tensor? bias"
    return torch._C.parse_schema(f"conv({tensors}, {lists}, int activation, int padding, int mode) -> Tensor")


def forward(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens=None, prebuilt_meta=None):
    """In place of the rule's output, it gives the indices that it was passed."""
    return g, [prebuilt_meta]


def chunks(ends, size):
    return torch.tensor([[0, index] for index in range(-(-int(ends[1]) // size))])


@pytest.fixture
def launched(monkeypatch):
    """Runs a case's call under a minor release. Returns the launched kernels' arguments, or else the output."""

    def launch(release, sample):
        calls = {}

        def kernel(name, result=lambda *args: args[0]):
            def record(*args, **kwargs):
                calls[name] = SimpleNamespace(args=args, **kwargs)
                return result(*args)

            record.default = SimpleNamespace(_schema=convolution_schema(release))
            return record

        def gates(a_log, a, b, dt_bias):
            return a[None], b[None]

        custom = {CONVOLUTION: kernel(CONVOLUTION)}
        custom |= {RECURRENT: kernel(RECURRENT, lambda *args: args[2])} if release >= 20 else {}
        custom |= {GATING: kernel(GATING, gates)} if 21 <= release <= 23 else {}
        offsets = ("prepare_chunk_offsets", "prepare_update_chunk_offsets", "prepare_final_chunk_indices")
        triton = {
            "triton_utils": {"init_device_properties_triton": lambda: None},
            "mamba.causal_conv1d": {"causal_conv1d_update_npu": kernel("triton update")},
            "fla.l2norm": {"l2norm_fwd": lambda x: x},
            "fused_gdn_gating": {"fused_gdn_gating_patch": kernel("triton gates", gates)},
            "fla.sigmoid_gating": {"fused_sigmoid_gating_delta_rule_update": kernel("triton rule")},
            "fla.chunk": {"chunk_gated_delta_rule_fwd": forward},
            "fla.utils": {"prepare_chunk_indices": chunks, **dict.fromkeys(offsets, lambda ends, size: ends)},
        }
        for name, members in triton.items():
            monkeypatch.setitem(sys.modules, f"vllm_ascend.ops.triton.{name}", SimpleNamespace(**members))
        monkeypatch.setitem(sys.modules, "vllm_ascend.utils", SimpleNamespace(enable_custom_op=lambda: True))
        monkeypatch.setitem(vars(torch.ops), "_C_ascend", SimpleNamespace(**custom))
        operator = CATALOGUE[sample.kernel_type]
        whole = operator.complete(sample)
        tensors = operator.inputs(whole, Maker(1, lambda tensor, spec: tensor))
        with monkeypatch.context() as patched:
            patched.setattr(importlib.util, "find_spec", lambda name: release >= 19)
            call = operator.npu(whole, tensors)
        output = call()
        return calls or output

    return launch


UPDATE = case("CausalConv1dUpdate", "bf16[3,32]; bf16[4,32]")
GATES = case("FusedGdnGating", "bf16[3,2,16]; bf16[3,2,16]; bf16[3,4]; bf16[3,4]; bf16[4]; bf16[4]")
STEP = case("RecurrentGatedDeltaRule", rule_inputs(3))


@pytest.mark.parametrize(
    ("release", "kernels"),
    [
        (18, ["triton update", "triton gates", "triton rule"]),
        (20, [CONVOLUTION, "triton gates", RECURRENT]),
        (23, [CONVOLUTION, GATING, RECURRENT]),
        (25, [CONVOLUTION, "triton gates", RECURRENT]),
    ],
)
def test_a_decode_launches_the_kernels_of_its_releases_engine(launched, release, kernels):
    assert [name for sample in (UPDATE, GATES, STEP) for name in launched(release, sample)] == kernels


def test_no_stand_in_is_timed_for_a_release_that_decodes_with_neither_kernel(launched):
    with pytest.raises(NotImplementedError, match="no fp32 state"):
        launched(19, STEP)


@pytest.mark.parametrize("release", [20, 23])
def test_the_convolution_gets_its_requests_in_the_form_of_its_release(launched, release):
    def requests(sample):
        *lists, _, _, mode = launched(release, sample)[CONVOLUTION].args[5:]
        assert all(isinstance(each, list) == (release == 20) for each in lists)
        return [each.tolist() if torch.is_tensor(each) else each or [] for each in lists], mode

    assert requests(UPDATE) == ([[0, 1, 2, 3], [0, 1, 2], [], []], 1)
    assert requests(case("CausalConv1dPrefill", "bf16[3,32]; bf16[4,32]")) == ([[0, 3], [0], [0], []], 0)


def test_the_custom_operators_get_the_engines_arguments(launched):
    a_log, _, _, dt_bias = launched(23, GATES)[GATING].args
    assert a_log.dtype == dt_bias.dtype == torch.float32
    call = launched(23, STEP)[RECURRENT]
    (_, key, value, state), lengths = call.args, call.actual_seq_lengths.tolist()
    assert (state.shape, state.dtype, lengths) == ((*value.shape, key.shape[2]), torch.float32, [0, 1, 1, 1])


def test_the_chunked_rule_gets_its_indices_ready_made(launched):
    indices = launched(23, case("ChunkGatedDeltaRule", rule_inputs(1300)))
    assert (indices.cu_seqlens_host, indices.chunk_indices_chunk64_host[-4:]) == ((0, 1300), (0, 19, 0, 20))
    # With four heads, the cumulative sum takes 1,024 tokens at once.
    assert (len(indices.chunk_indices_large_block), len(indices.block_indices_cumsum)) == (2, 2)
