"""An engine: the serving software whose own layers are measured, in place of the catalogue's calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from opledger.core.collective import is_collective

EngineName = Literal["vllm"]
Launch = Literal["eager", "graph"]

# The releases of vLLM, as major and minor, on which every layer and step has been run.
TESTED_RELEASES = ("0.32",)

# The kernel types of an engine's time outside its kernels: in a whole step, and between the kernels of one layer.
STEP_OVERHEAD, LAYER_OVERHEAD = "EngineStep", "EngineLayer"
OVERHEADS = (STEP_OVERHEAD, LAYER_OVERHEAD)

# The kernels that are measured through the engine. It has no all-to-all, and calls torch for the simplest operators.
ENGINE_KERNELS = frozenset(
    {
        *("MatMulV2", "MatMulV3", "MatMulCommon", "GatherV2", "SwiGlu", "FusedMoE", "FusedInferAttentionScore"),
        *("RmsNorm", "AddRmsNorm", "AddRmsNormBias", "_triton_rope", "ApplyRotaryPosEmb", "QkvProjectionNorm"),
        *("hcom_allReduce_", "hcom_allGather_", "hcom_reduceScatter_"),
        *OVERHEADS,
    }
)

# For each kernel whose time depends on more than its shapes, the setting that says how its work is distributed.
_DISTRIBUTED_BY = {"FusedInferAttentionScore": "kv_lengths", "FusedMoE": "routing"}
# Every earlier row of attention had equal lengths, so that is the distribution without a name.
_PLAIN = "even"


@dataclass(frozen=True)
class Launching:
    """The settings that decide who launches a kernel, how, and on what data. They give three parts of its method."""

    engine: EngineName | None = None
    launch: Launch = "eager"
    # The values of the settings `kv_lengths` and `routing`.
    distributions: Mapping[str, str] = field(default_factory=dict)

    def parts(self, kernel_type: str) -> dict[str, str]:
        """The kernel's `implementation`, `launch` and `distribution`."""
        distribution = self.distributions.get(_DISTRIBUTED_BY.get(kernel_type, ""), _PLAIN)
        # Ranks would have to capture a collective together, and an overhead is time on the host.
        eager = is_collective(kernel_type) or kernel_type in OVERHEADS
        return {
            "implementation": self.engine if self.engine and kernel_type in ENGINE_KERNELS else "catalogue",
            "launch": "eager" if eager else self.launch,
            "distribution": "" if distribution == _PLAIN else distribution,
        }
