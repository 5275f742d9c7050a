"""The sizes of a plain decoder: grouped-query attention, RMS norms, and a gated MLP or experts in every layer."""

from dataclasses import dataclass

from opledger.core.errors import InputError
from opledger.core.workload import Layout, ModelWorkload
from opledger.simulators.common.model_config import ModelConfig

# The architectures that are such decoders, each with whether it normalises the heads of queries and keys.
_NORMALISES_HEADS = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2"), False),
    **dict.fromkeys(("qwen3", "qwen3_moe"), True),
}
_LARGEST_SIZE = 2**24


@dataclass(frozen=True)
class Decoder:
    """Sizes are the whole model's. `inner` is the width of the MLP, or of one expert. A dense model has no experts."""

    model_type: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int
    vocabulary: int
    positions: int
    experts: int = 0
    top_k: int = 0

    @classmethod
    def read(cls, config: ModelConfig, title: str) -> "Decoder":
        """Takes the defaults that both simulators take. `title` names the one that wants the model."""
        values, model_type = config.values, config.values["model_type"]
        if model_type not in _NORMALISES_HEADS:
            raise InputError(
                f"{config.path} is a {model_type!r} model, and only {', '.join(_NORMALISES_HEADS)} "
                f"can be measured for {title}"
            )

        def size(*names: str, default: int | None = None) -> int:
            value = next((values[name] for name in names if values.get(name)), default)
            if type(value) is not int or not 0 <= value <= _LARGEST_SIZE:
                raise InputError(f"{config.path} must give {names[-1]} as a whole number from 1 to {_LARGEST_SIZE}")
            return value

        width, heads = size("hidden_size"), size("num_attention_heads")
        experts = size("num_local_experts", "num_experts", default=0)
        decoder = cls(
            model_type,
            size("num_hidden_layers"),
            width,
            heads,
            size("num_key_value_heads", default=heads),
            size("head_dim", default=width // heads),
            size(*["moe_intermediate_size"] * bool(experts), "intermediate_size"),
            size("vocab_size"),
            size("max_position_embeddings"),
            experts,
            size("num_experts_per_tok") if experts else 0,
        )
        if heads % decoder.kv_heads or decoder.head_dim % 2 or not decoder.head_dim or decoder.top_k > experts:
            raise InputError(f"{config.path} has heads or experts whose numbers and sizes do not fit together")
        if experts and (values.get("mlp_only_layers") or values.get("decoder_sparse_step", 1) != 1):
            raise InputError(f"{config.path} has layers without experts, and {title} would price them as having some")
        return decoder

    @property
    def normalises_heads(self) -> bool:
        return _NORMALISES_HEADS[self.model_type]

    @property
    def weight_bytes(self) -> int:
        """In bf16, without the norms."""
        attention, mlp = 2 * self.head_dim * (self.heads + self.kv_heads), 3 * self.inner * (self.experts or 1)
        return 2 * self.width * (self.layers * (attention + mlp) + 2 * self.vocabulary)

    def attention(self, tp: int) -> tuple[int, int, int]:
        """One rank's query heads and KV heads, and their size."""
        return self.heads // tp, -(-self.kv_heads // tp), self.head_dim

    def qkv_width(self, tp: int) -> int:
        heads, kv_heads, dim = self.attention(tp)
        return (heads + 2 * kv_heads) * dim


@dataclass(frozen=True)
class Model:
    workload: ModelWorkload
    config: ModelConfig
    decoder: Decoder

    @classmethod
    def of(cls, workload: ModelWorkload, config: ModelConfig, title: str) -> "Model":
        """Refuses what no export has rows for."""
        decoder = Decoder.read(config, title)
        if (workload.quantization or config.quantization) != "none":
            raise InputError(f"{workload.name} is quantised, and {title} gets only bf16 rows; give --quantization none")
        if workload.mtp.high:
            raise InputError(f"multi-token prediction is not measured for {title}; leave out --mtp")
        if workload.image:
            raise InputError(f"a vision tower is not measured for {title}; leave out --image")
        window = config.values.get("use_sliding_window", True) and config.values.get("sliding_window")
        if isinstance(window, int) and 0 < window <= workload.context.high:
            raise InputError(
                f"{config.path} attends to a window of {window} tokens, and {title} would price the whole context; "
                "give a shorter --context"
            )
        for tp in workload.tp.degrees:
            config.check_heads(tp)
        return cls(workload, config, decoder)

    def require_divisible(self, layout: Layout) -> None:
        """Each rank needs whole experts, and an equal part of the MLP or of each expert."""
        decoder = self.decoder
        parts = layout.devices // layout.ep if decoder.experts else layout.tp
        if decoder.inner % parts or decoder.experts % layout.ep:
            what = f"{decoder.experts} experts of width" if decoder.experts else "MLP's width of"
            raise InputError(f"{layout} does not divide the {what} {decoder.inner} of {self.config.path}")
