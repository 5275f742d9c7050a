"""What the vendors' source says of chips, buffers, schemas and limits."""

import json
from types import SimpleNamespace

import pytest
import torch
from synthetic_capture import Kernel, Prof

from opledger.collectors.ascend.attribution import Attribution, Unattributable
from opledger.collectors.captures.kernels import read_kernels
from opledger.collectors.captures.layout import find_captures
from opledger.collectors.launch.environment import hccl_defaults, network_defaults
from opledger.collectors.launch.hosts import Host, Slot
from opledger.collectors.operators import Maker
from opledger.collectors.operators.builtin import moe
from opledger.collectors.operators.catalogue import load_catalogue
from opledger.collectors.worker.markers import marker_shape
from opledger.core.case import Case
from opledger.core.hardware import declared_peak, expansion_mode
from opledger.core.method import settings_of
from opledger.core.stack import Stack
from opledger.core.tensors import parse_specs
from opledger.tasks.cluster.stacks import StackMismatch, agreed_stack, stack_doubts
from opledger.tasks.config import Configuration

CATALOGUE = load_catalogue()
FIA, FUSED = "FusedInferAttentionScore", "DispatchFFNCombine"
A2, A3 = "ATLAS_800_A2_376T_64G", "ATLAS_800_A3_752T_128G_DIE"
VERSION = "vllm_ascend/vllm0.18.0_torch2.9.0_cann8.5"
HOST = Host("node", "python", address="10.0.0.2", interface="bond0")


def case(kernel, inputs, **attrs):
    return CATALOGUE[kernel].complete(Case.of(kernel, parse_specs(inputs), (), attrs))


def deepseek_experts(tokens):
    return f"bf16[{tokens},7168]; int8[16,7168,4096]; int8[16,2048,7168]; int32[{tokens},8]"


@pytest.mark.parametrize(("tokens", "buffer"), [(1158, None), (1159, "201")])
def test_hccls_buffer_grows_once_the_routed_tokens_outgrow_it(tokens, buffer):
    needed = moe.hccl_buffer_mib([case(FUSED, deepseek_experts(size), ep_size=16) for size in (1, tokens)])
    assert hccl_defaults(Slot(HOST, 0, "npu0"), 1, 60, needed, {}).get("HCCL_BUFFSIZE") == buffer


@pytest.mark.parametrize(("device", "refused"), [(A2, ["is built only for the A3"]), (A3, [])])
def test_the_fused_expert_layer_is_planned_only_for_its_chip(opledger, tmp_path, device, refused):
    suite = {"operators": [{"kernel": FUSED, "inputs": deepseek_experts(8), "attrs": {"ep_size": 16}}]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    plan = opledger("plan", "--suite", "suite.yaml", "--stack", f"{device}/{VERSION}", "--json").json
    assert ([each["reason"] for each in plan["unsupported"]], len(plan["cases"])) == (refused, 1 - len(refused))


@pytest.mark.parametrize("biases", ["", "Tensor[]? bias1, Tensor[]? bias2, ", "Tensor[] bias1, Tensor[] bias2, "])
def test_the_fused_expert_layer_is_called_rightly_in_every_release(monkeypatch, biases):
    seen = {}
    with torch.library._scoped_library("some_release", "DEF") as library:
        library.define(
            "fused(Tensor x, Tensor[] weight1, Tensor[] weight2, Tensor expert_idx, Tensor[] scale1, Tensor[] scale2, "
            f"{biases}Tensor probs, str group, int max_output_size, Tensor! out, Tensor! expert_token_nums) -> ()"
        )
        library.impl("fused", lambda *arguments: seen.update(probs=arguments[-5], group=arguments[-4]), "CPU")
        backend = SimpleNamespace(get_hccl_comm_name=lambda rank: "the group")
        world = SimpleNamespace(WORLD=SimpleNamespace(_get_backend=lambda device: backend))
        monkeypatch.setattr(moe, "custom_operator", lambda name: torch.ops.some_release.fused)
        monkeypatch.setattr(moe.torch, "device", str)
        monkeypatch.setattr(moe.torch, "distributed", SimpleNamespace(get_rank=lambda: 0, group=world))
        small = case(FUSED, "bf16[5,256]; int8[2,256,128]; int8[2,64,256]; int32[5,4]", ep_size=2)
        tensors = CATALOGUE[FUSED].inputs(small, Maker(1, lambda tensor, spec: tensor))
        CATALOGUE[FUSED].npu(small, tensors)()
    assert seen["probs"].equal(tensors[-1]) and seen["group"] == "the group"


def latent(heads):
    caches = "bf16[2,1,16,512]; bf16[2,1,16,512]"
    return case(FIA, f"bf16[1,{heads},1,512]; {caches}; bf16[1,{heads},1,64]; bf16[2,1,16,64]", avg_seq_len=9)


def paged(dim=128, block=128):
    return case(FIA, f"bf16[1,4,{dim}]; bf16[2,{block},{dim}]; bf16[2,{block},{dim}]", avg_seq_len=9)


def quantised(depth):
    return case("QuantBatchMatmulV3", f"int8[1,{depth}]; int8[{depth},32]; fp32[32]")


def sparse(kernel, heads, dim):
    return case(kernel, f"bf16[1,{heads},{dim}]; bf16[1,16,1,{dim}]", avg_seq_len=9)


def cache_write(width):
    tables, caches = "bf16[1,1,1,64]; bf16[1,1,1,64]", f"bf16[1,16,1,64]; bf16[1,16,1,{width}]"
    return case("KvRmsNormRopeCache", f"bf16[1,1,1,{width + 64}]; bf16[{width}]; {tables}; int64[1]; {caches}")


@pytest.mark.parametrize(
    ("within", "beyond", "limit"),
    [
        (paged(dim=192), paged(dim=64), "128 or 192"),
        (paged(block=1024), paged(block=1040), "up to 1,024"),
        (paged(block=16), paged(block=24), "multiples of 16"),
        (latent(128), latent(256), "up to 128"),
        (latent(32), latent(24), "power of two"),
        (sparse("SparseFlashAttention", 16, 512), sparse("SparseFlashAttention", 12, 512), "power of two"),
        (sparse("LightningIndexer", 64, 128), sparse("LightningIndexer", 32, 128), "64 heads"),
        (quantised(65535), quantised(65536), "below 65,536"),
        (*(case("GroupedMatmul", f"bf16[2,8]; bf16[2,8,{width}]") for width in (65535, 65536)), "below 65,536"),
        (cache_write(512), cache_write(256), "width of 512"),
    ],
)
def test_a_case_on_each_side_of_each_documented_limit(within, beyond, limit):
    operator = CATALOGUE[within.kernel_type]
    assert (operator.ascend_limit(within), limit in operator.ascend_limit(beyond)) == ("", True)


def named(chip, stack=None):
    """The device that a chip's times are filed under, and the checks that warn of it."""
    target = Configuration.load(None).select_one(None, stack and f"{stack}/{VERSION}")
    libraries = {"torch": "2.9.0", "cann": "8.5.0", "vllm-ascend": "0.18.0"}
    facts = {"kind": "npu", "chip": chip, "libraries": libraries}
    agreed = agreed_stack(target, {HOST: facts})
    return agreed.device, [each.check for each in stack_doubts(target, agreed, facts)]


@pytest.mark.parametrize(
    ("chip", "device", "warned"),
    [
        ("Ascend910B1", A2, True),
        ("Ascend910B2", A2, False),
        ("Ascend910B2C", A2, False),
        ("Ascend910B3", "ATLAS_800_A2_313T_64G", False),
        ("Ascend910B4", "ATLAS_800_A2_280T_32G_PCIE", True),
        ("Ascend910B4-1", "ATLAS_800_A2_280T_64G", False),
        ("Ascend910_9362", "ATLAS_800_A3_560T_128G_DIE", False),
        ("Ascend910_9372", "ATLAS_800_A3_560T_128G_DIE", True),
        *((f"Ascend910_93{end}", A3, False) for end in (81, 82, 91, 92)),
    ],
)
def test_each_chip_has_a_device_and_an_inexact_one_is_warned_of(chip, device, warned):
    assert named(chip) == (device, ["chip"] * warned)
    assert declared_peak(device)


@pytest.mark.parametrize(
    ("chip", "version", "said"),
    [
        ("Ascend910B1", "0.18.0", "mixes Ascend910B2 with Ascend910B1 on other"),
        ("Ascend910B2", "0.18.0.dev55+gabc", "mixes a release with vllm-ascend 0.18.0.dev55"),
    ],
)
def test_hosts_that_would_have_one_stack_and_are_not_alike_are_refused(chip, version, said):
    libraries = {"torch": "2.9.0", "cann": "8.5.0", "vllm-ascend": "0.18.0"}
    first = {"kind": "npu", "chip": "Ascend910B2", "libraries": libraries}
    other = first | {"chip": chip, "libraries": libraries | {"vllm-ascend": version}}
    with pytest.raises(StackMismatch, match=said):
        agreed_stack(Configuration.load(None).targets[0], {HOST: first, Host("other", "python"): other})


def test_the_user_can_name_the_board():
    assert named("Ascend910B4", "ATLAS_800_A2_280T_32G_PCIE") == ("ATLAS_800_A2_280T_32G_PCIE", [])
    assert named("Ascend910B4", "ATLAS_800_A2_280T_32G") == ("ATLAS_800_A2_280T_32G", ["stack"])


def test_without_vllm_ascend_the_recorded_mode_is_the_chips_default():
    assert [expansion_mode(Stack(device, "torch_npu", "cann8.5")) for device in (A2, A3)] == ["HOST", "AI_CPU"]


def test_a_rank_across_hosts_is_told_its_interface_unless_the_user_chose_one():
    wanted = {"HCCL_IF_IP": "10.0.0.2", "HCCL_SOCKET_IFNAME": "=bond0", "GLOO_SOCKET_IFNAME": "bond0"}
    assert network_defaults(HOST, {}).items() >= wanted.items()
    assert "HCCL_IF_IP" not in network_defaults(HOST, {"HCCL_SOCKET_IFNAME": "eth1"})


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((name, True) for name in ("NCCL_P2P_DIRECT_DISABLE", "NCCL_GRAPH_MIXING_SUPPORT", "ASCEND_CUSTOM_OPP_PATH")),
        *((name, True) for name in ("VLLM_ASCEND_ENABLE_NZ", "HCCL_OP_EXPANSION_MODE", "NCCL_IB_ADDR_FAMILY")),
        *((name, False) for name in ("HCCL_IF_IP", "VLLM_HOST_IP", "ASCEND_RT_VISIBLE_DEVICES", "NCCL_DEBUG")),
    ],
)
def test_a_variable_is_part_of_the_method_unless_it_is_known_not_to_bear_on_a_time(name, counts):
    assert (settings_of({name: "1"}) != settings_of({})) == counts


def marked(directory, *kernels):
    markers = (Kernel("Neg", 1, ",".join(map(str, marker_shape(0, edge))), "FLOAT") for edge in (False, True))
    Prof(directory / "PROF_000001_1_x", [next(markers), *kernels, next(markers)])
    return Attribution(read_kernels(find_captures(directory)[0]))


def test_another_collectives_rows_are_not_taken_for_a_cases(tmp_path):
    plain = Kernel("hcom_alltoall_", 9, "N/A", name="hcom_alltoall__1_0_1", core="COMMUNICATION")
    with pytest.raises(Unattributable, match="hcom_alltoall_, which is another collective"):
        marked(tmp_path, plain).times(0, "hcom_alltoallv_", 1)


def test_an_ascend_950s_collective_is_not_taken_for_a_duplicate(tmp_path):
    own = Kernel("hcom_allGather_AicpuKernel_", 9, "N/A", name="hcom_allGather_AicpuKernel_015_0_1", core="HCCL")
    times = marked(tmp_path, own, Kernel("allgatherAicpuKernel", 8, "N/A", name="allgatherAicpuKernel"))
    seen = times.times(0, "hcom_allGather_", 1)
    assert (seen.samples_us, seen.launched_kernels) == ([9], ["hcom_allGather_"])
