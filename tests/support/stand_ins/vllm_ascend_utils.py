"""A stand-in for vllm_ascend.utils, as in 0.18: enabling the custom operators does not put them on CANN's path."""

from pathlib import Path

import torch
import torch_npu

_library = torch.library.Library("_C_ascend", "DEF")
_library.define("npu_add_rms_norm_bias(Tensor x, Tensor r, Tensor g, Tensor? b, float e) -> (Tensor, Tensor, Tensor)")


def _add_rms_norm(x, residual, gamma, beta, epsilon):
    if str(Path(__file__).parent / "_cann_ops_custom/vendors/vllm-ascend") not in torch_npu.CUSTOM_OPP_PATH.split(":"):
        raise RuntimeError("aclnnAddRmsNormBias is not in libopapi.so")
    total = x + residual
    scale = (total.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return torch_npu.npu_rms_norm(total, gamma, epsilon)[0], scale, total


_library.impl("npu_add_rms_norm_bias", _add_rms_norm, "CPU")


def enable_custom_op():
    return True
