"""What the portable calls do while they are timed."""

import pytest
import torch
from operator_samples import CATALOGUE, FIA, case
from torch.utils._python_dispatch import TorchDispatchMode

from opledger.collectors.operators import Maker


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.allocated = [], 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and not func._schema.is_mutable:
            self.seen.append((func.overloadpacket.__name__, args))
            self.allocated += sum(each.nbytes for each in torch.utils._pytree.tree_leaves(result))
        return result


def timed(sample):
    operator = CATALOGUE[sample.kernel_type]
    whole = operator.complete(sample)
    call = operator.portable(whole, operator.inputs(whole, Maker(1, lambda tensor, spec: tensor)))
    with Calls() as calls:
        call()
    return calls, operator.footprint(whole)


def test_latent_attention_does_not_copy_its_cache_for_each_head():
    caches = "bf16[16,1,128,512]; bf16[16,1,128,512]"
    sample = case(FIA, f"bf16[2,128,1,512]; {caches}; bf16[2,128,1,64]; bf16[16,1,128,64]", avg_seq_len=1024)
    calls, footprint = timed(sample)
    assert calls.allocated < footprint


@pytest.mark.parametrize(
    "sample",
    [
        case("QuantBatchMatmulV3", "int8[20,64]; int8[64,96]; fp32[96]"),
        case("GroupedMatmul", "int8[10,64]; int8[2,64,96]"),
        case("mla_preprocess_0_mix_aic", "bf16[5,256]", local_num_heads=2, q_lora_rank=64),
    ],
    ids=str,
)
def test_an_int8_product_gets_its_weight_column_by_column_and_ready_made(sample):
    calls, _ = timed(sample)
    weights = [arguments[1] for name, arguments in calls.seen if name == "_int_mm"]
    assert weights and all(weight.stride() == (1, len(weight)) for weight in weights)
    assert not [name for name, arguments in calls.seen if name == "clone" and arguments[0].dtype == torch.int8]
