"""All that depends on vLLM's version: starting it, stepping it, and the names and arguments of its layers.

It has run on vLLM 0.32. What is said of 0.18 or of vllm-ascend was read in the source: vLLM 0.18, and vllm-ascend 0.18
and 0.23.
vLLM is imported inside functions, because it reads its environment and picks its platform when it is imported.
"""

import copy
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

_LAYERS = "vllm.model_executor.layers"
# For each kind of layer, its module and its class. The last that exists is taken.
_CLASSES = {
    "linear": [("linear", "LinearBase")],
    "embedding": [("vocab_parallel_embedding", "VocabParallelEmbedding")],
    "logits": [("logits_processor", "LogitsProcessor")],
    "norm": [("layernorm", "RMSNorm")],
    "swiglu": [("activation", "SiluAndMul")],
    "rope": [("rotary_embedding", "RotaryEmbedding")],
    "attention": [("attention", "Attention")],
    "experts": [("fused_moe", "FusedMoE"), ("fused_moe.runner.moe_runner", "MoERunner")],
}
_NAMES = (f"measured.{number}" for number in itertools.count(1))


def _layers(module: str) -> Any:
    return import_module(f"{_LAYERS}.{module}")


def layer_classes(kind: str) -> tuple[Any, ...]:
    found = (getattr(_layers(module), name, None) for module, name in _CLASSES[kind] if _has(f"{_LAYERS}.{module}"))
    return tuple(cls for cls in found if isinstance(cls, type))


def _has(module: str) -> bool:
    try:
        return bool(import_module(module))
    except ModuleNotFoundError:
        return False


@contextmanager
def _shared_memory(name: str) -> Iterator[None]:
    """Removes the CPU communicator's files once every rank has mapped them, since a kill would leave them behind."""
    try:
        yield
    finally:
        for file in Path("/dev/shm").glob(f"{name}-*"):
            file.unlink(missing_ok=True)


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The most that one step must hold: requests, new tokens, the tokens of one request, and bytes of KV cache."""

    requests: int
    tokens: int
    length: int
    kv_bytes: int


class Vllm:
    """A vLLM with dummy weights, whose scheduler and one of whose ranks run in this process.

    With several ranks, each runs its own scheduler, as under torchrun, and joins torch.distributed's default group.
    """

    def __init__(
        self, config: Mapping[str, Any], capacity: Capacity, place: Mapping[str, Any], **arguments: Any
    ) -> None:
        """`place` has this process's `rank`, the group's `size`, its `device`, and a `name` that all ranks share."""
        rank, size = place["rank"], place["size"]
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(place["device"]))
        from vllm import LLM
        from vllm.v1.executor import uniproc_executor

        directory = Path("model").absolute()
        directory.mkdir(exist_ok=True)
        (directory / "config.json").write_text(json.dumps(config), encoding="utf-8")
        executor = uniproc_executor.ExecutorWithExternalLauncher if size > 1 else uniproc_executor.UniProcExecutor
        # Left alone, one rank would open a port and take device 0, and all groups on a CPU would share their memory.
        meeting = (f"file://{directory / place['name']}", rank, place["device"])
        with patch.object(executor, "_distributed_args", lambda _: meeting), _shared_memory(place["name"]):
            llm = LLM(
                model=str(directory),
                load_format="dummy",
                skip_tokenizer_init=True,
                enable_prefix_caching=False,
                async_scheduling=False,
                tensor_parallel_size=size,
                distributed_executor_backend="external_launcher" if size > 1 else "uni",
                max_num_seqs=capacity.requests,
                max_num_batched_tokens=max(capacity.tokens, capacity.requests),
                max_model_len=capacity.length,
                kv_cache_memory_bytes=capacity.kv_bytes,
                **arguments,
            )
        self._engine, self._ids = llm.llm_engine, map(str, itertools.count())
        self.config = self._engine.vllm_config
        (self.model,) = llm.apply_model(lambda model: model)

    @contextmanager
    def serving(self, prompts: Sequence[list[int]], steps: int) -> Iterator[None]:
        """Adds greedy requests that outlast so many steps, of which the first is their prefill, and then drops them."""
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=steps + 1, ignore_eos=True, temperature=0, detokenize=False)
        names = [next(self._ids) for _ in prompts]
        for name, prompt in zip(names, prompts, strict=True):
            self._engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        yield
        self._engine.abort_request(names)
        # The model runner learns in the next step that they are gone.
        self._engine.step()

    def step(self) -> int:
        """Runs one step, and returns the number of requests that got a token."""
        return len(self._engine.step())

    def decoder_layers(self) -> list[torch.nn.Module]:
        return [module for module in self.model.modules() if type(module).__name__.endswith("DecoderLayer")]

    @staticmethod
    def communicator() -> Any:
        """The tensor-parallel group, with `all_reduce`, `all_gather` and `reduce_scatter`."""
        return import_module("vllm.distributed").get_tp_group()

    @contextmanager
    def building(self, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
        """The state in which vLLM builds a model's layers, and they choose their kernels."""
        from vllm.config import set_current_vllm_config

        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            with set_current_vllm_config(self.config), device:
                yield
        finally:
            torch.set_default_dtype(before)


class Workbench:
    """Builds single layers beside a running engine's model, and keeps the state in which a step would call them.

    That state is copied from a real step, so it has whatever the platform adds.
    """

    def __init__(self, engine: Vllm) -> None:
        from vllm.forward_context import get_forward_context

        self._engine, self._built = engine, list[str]()
        self._host: Any = next(each for each in engine.model.modules() if isinstance(each, layer_classes("attention")))
        builder = self._host.attn_backend.get_builder_cls()
        build, forward, seen = builder.build, engine.model.forward, dict[str, Any]()

        def note_requests(own: Any, common_prefix_len: int, common_attn_metadata: Any, *more: Any, **keys: Any) -> Any:
            seen["requests"] = common_attn_metadata
            return build(own, common_prefix_len, common_attn_metadata, *more, **keys)

        def note_call(*args: Any, **kwargs: Any) -> Any:
            seen["context"], seen["call"] = copy.copy(get_forward_context()), lambda: forward(*args, **kwargs)
            return forward(*args, **kwargs)

        with patch.object(builder, "build", note_requests), patch.object(engine.model, "forward", note_call):  # noqa: SIM117
            with engine.serving([[1, 2]], 2):
                engine.step()
                engine.step()
        self._requests, self._context = seen["requests"], seen["context"]
        # Runs the engine's own small model for one token.
        self.forward: Callable[[], Any] = seen["call"]

    @contextmanager
    def calling(self) -> Iterator[None]:
        """The state in which layers are called. Those that are built within it are forgotten at its end."""
        from vllm.forward_context import override_forward_context

        try:
            with override_forward_context(self._context), torch.inference_mode():
                yield
        finally:
            while self._built:
                name = self._built.pop()
                for known in (self._context.no_compile_layers, self._context.attn_metadata, self._context.slot_mapping):
                    known.pop(name, None)

    def _name(self) -> str:
        self._built.append(next(_NAMES))
        return self._built[-1]

    def _loaded(self, layer: Any, **weights: torch.Tensor | None) -> Any:
        """The layer with these weights, packed as they are after a model is loaded."""
        for name, parameter in layer.named_parameters():
            if (weight := weights.get(name.rpartition(".")[2])) is not None:
                parameter.data[: len(weight)].copy_(weight)
        for module in layer.modules():
            if method := getattr(module, "quant_method", None):
                method.process_weights_after_loading(module)
                break
        return layer

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        """`weight` is (N, K). The layer returns a pair, whose first item is the product."""
        with self._engine.building(weight.dtype, weight.device):
            sizes = weight.shape[::-1]
            layer = _layers("linear").ColumnParallelLinear(*sizes, bias=bias is not None, prefix=self._name())
            return self._loaded(layer, weight=weight, bias=bias)

    def embedding(self, table: torch.Tensor) -> Any:
        with self._engine.building(table.dtype, table.device):
            layer = layer_classes("embedding")[-1](*table.shape)
            layer.weight.data[: len(table)].copy_(table)
            return layer

    def norm(self, gamma: torch.Tensor, epsilon: float) -> Any:
        with self._engine.building(gamma.dtype, gamma.device):
            return self._loaded(layer_classes("norm")[-1](len(gamma), eps=epsilon), weight=gamma)

    def swiglu(self, like: torch.Tensor) -> Any:
        with self._engine.building(like.dtype, like.device):
            return layer_classes("swiglu")[-1]()

    def rope(self, table: torch.Tensor) -> Any:
        """`table` has a row for each position: its cosines, and then its sines."""
        positions, dim = table.shape
        with self._engine.building(table.dtype, table.device):
            layer = layer_classes("rope")[-1](dim, dim, positions, 10000.0, True, table.dtype)
            layer.cos_sin_cache.copy_(table)
            return layer

    def experts(self, gate_up: torch.Tensor, down: torch.Tensor, top_k: int) -> Any:
        """The weights are (experts, 2 x inner, width) and (experts, width, inner). It takes tokens and their logits."""
        module, (count, width, inner) = _layers("fused_moe"), down.shape
        # In 0.18 the layer is the class FusedMoE.
        make = getattr(module, "FusedMoEFactory", None) or module.FusedMoE
        with self._engine.building(down.dtype, down.device):
            sizes = {"num_experts": count, "top_k": top_k, "hidden_size": width, "intermediate_size": inner}
            layer = make(**sizes, renormalize=True, prefix=self._name())
            owner = getattr(layer, "routed_experts", layer)
            self._loaded(owner, w13_weight=gate_up, w2_weight=down)
        if down.device.type == "npu":
            # vllm-ascend chooses in each step how tokens reach the experts, and for the host's dense model it has not.
            on_one_rank = import_module("vllm_ascend.ascend_forward_context").MoECommType.ALLGATHER
            method = import_module("vllm_ascend.ops.fused_moe.moe_comm_method").get_moe_comm_method(on_one_rank)
            self._context.moe_comm_type, self._context.moe_comm_method = on_one_rank, method
        return layer

    def attention(self, heads: int, new: Sequence[int], keys: Sequence[torch.Tensor], values: Sequence[Any]) -> Any:
        """A layer in a step of requests with so many `new` tokens, whose paged cache holds those keys and values.

        Each request's are (tokens, KV heads, dim), and include the new tokens.
        """
        (_, kv_heads, dim), dtype, device = keys[0].shape, keys[0].dtype, keys[0].device
        config, name = copy.copy(self._engine.config), self._name()
        # Some metadata builders take the heads from the model, and not from the layer.
        config.model_config = copy.copy(config.model_config)
        sizes = {"get_num_attention_heads": heads, "get_num_kv_heads": kv_heads, "get_head_size": dim}
        vars(config.model_config).update({method: lambda *_, size=size: size for method, size in sizes.items()})
        with self._engine.building(dtype, device):
            layer = layer_classes("attention")[-1](
                heads, dim, dim**-0.5, num_kv_heads=kv_heads, cache_config=config.cache_config, prefix=name
            )
            layer.process_weights_after_loading(dtype)
            spec = layer.get_kv_cache_spec(config)
            builder = layer.attn_backend.get_builder_cls()(spec, [name], config, device)
        lengths = [len(each) for each in keys]
        table, slots = _pages(lengths, spec.block_size)
        written = torch.cat([own[-count:] for own, count in zip(slots, new, strict=True)])
        self._fill(layer, spec.block_size, int(table.max()) + 1, torch.cat(slots).to(device), keys, values)
        requests = self._requests_of(new, lengths, table, written)
        with self._engine.building(dtype, torch.device("cpu")):
            self._context.attn_metadata[name] = builder.build(0, requests)
        self._context.slot_mapping[name] = requests.slot_mapping
        return layer

    def _fill(self, layer: Any, block_size: int, blocks: int, slots: torch.Tensor, *parts: Sequence[Any]) -> None:
        """Gives the layer a cache in the engine's layout, and writes the keys and the values into those slots."""
        key, value = (torch.cat(list(each)) for each in parts)
        _, kv_heads, dim = key.shape
        # In 0.18 a layer has a list of caches, with one item.
        listed = isinstance(self._host.kv_cache, list)
        own = self._host.kv_cache[0] if listed else self._host.kv_cache
        cache: Any
        if isinstance(own, tuple):
            # vllm-ascend keeps keys and values apart, each as (blocks, block size, KV heads, dim).
            cache = tuple(key.new_zeros(blocks, block_size, kv_heads, dim) for _ in own)
            for half, written in zip(cache, (key, value), strict=True):
                half.flatten(0, 1).index_copy_(0, slots, written)
        else:
            shape_of = getattr(layer.attn_backend, "get_kv_cache_shape", None)
            shape = shape_of(blocks, block_size, kv_heads, dim) if shape_of else (blocks, kv_heads, block_size, 2 * dim)
            cache = torch.empty_permuted(shape, own.dim_order(), dtype=key.dtype, device=key.device).zero_()
            layer.impl.do_kv_cache_update(layer, key, value, cache, slots)
        layer.kv_cache = [cache] if listed else cache

    def _requests_of(self, new: Sequence[int], lengths: Sequence[int], table: torch.Tensor, slots: torch.Tensor) -> Any:
        """The real step's description of its requests, with ours in each field that this version and platform use."""
        starts, totals = [0, *itertools.accumulate(new)], torch.tensor(lengths)
        cached = totals - torch.tensor(new)
        ours = {
            **dict.fromkeys(("query_start_loc", "query_start_loc_cpu"), torch.tensor(starts)),
            **dict.fromkeys(("seq_lens", "seq_lens_cpu", "_seq_lens_cpu", "seq_lens_cpu_upper_bound"), totals),
            **dict.fromkeys(("num_computed_tokens_cpu", "_num_computed_tokens_cpu"), cached),
            **dict.fromkeys(("num_actual_tokens", "num_input_tokens"), starts[-1]),
            "num_reqs": len(new),
            "max_query_len": max(new),
            "max_seq_len": max(lengths),
            "block_table_tensor": table,
            "slot_mapping": slots,
            "is_prefilling": cached == 0,
            "positions": torch.cat([torch.arange(end - count, end) for count, end in zip(new, lengths, strict=True)]),
            "actual_seq_lengths_q": starts[1:],
        }
        changes: dict[str, Any] = {}
        for name in (field.name for field in dataclasses.fields(self._requests)):
            if (theirs := getattr(self._requests, name)) is None:
                continue
            if name in ours:
                changes[name] = torch.as_tensor(ours[name]).to(theirs) if torch.is_tensor(theirs) else ours[name]
            elif name.endswith("_cache"):
                changes[name] = None
            elif name == "attn_state":
                state = "DecodeOnly" if max(new) == 1 else "ChunkedPrefill" if cached.any() else "PrefillNoCache"
                changes[name] = type(theirs)[state]
        return dataclasses.replace(self._requests, **changes)


def _pages(lengths: Sequence[int], block_size: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """A block table, and the slot of each request's tokens. As in vLLM, the blocks come in turn from 1."""
    counts = [-(-length // block_size) for length in lengths]
    blocks = torch.arange(1, sum(counts) + 1).split(counts)
    slots = [(own[:, None] * block_size + torch.arange(block_size)).flatten() for own in blocks]
    table = torch.nn.utils.rnn.pad_sequence(list(blocks), batch_first=True)
    return table, [own[:length] for own, length in zip(slots, lengths, strict=True)]
