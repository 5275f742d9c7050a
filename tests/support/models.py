"""Small models' directories, and a stand-in for the simulator that would build them."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

_COMMON = {
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 2,
    "hidden_size": 192,
    "intermediate_size": 640,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2, "norm_topk_prob": True}
_DELTA_RULE = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_VISION = {
    "depth": 2,
    "hidden_size": 96,
    "intermediate_size": 320,
    "num_heads": 4,
    "out_hidden_size": 192,
    "patch_size": 16,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [0],
}


def _rope(*sections, **more):
    """Parameters of a RoPE whose frequencies are divided among time, height and width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, **more}}


CONFIGS = {
    "dense": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 64},
    "moe": {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "head_dim": 64, "num_experts": 8}
    | _EXPERTS,
    "mla": {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_key_value_heads": 4}
    | {"q_lora_rank": 96, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
    | {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_shared_experts": 1, "n_group": 2, "topk_group": 1}
    | _EXPERTS,
    "qwen3_5": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": _COMMON | _DELTA_RULE | _rope(3, 3, 2, partial_rotary_factor=0.25),
        "vision_config": _VISION | {"deepstack_visual_indexes": []},
    },
    "qwen3_next": {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "num_experts": 8}
    | {"shared_expert_intermediate_size": 128, "partial_rotary_factor": 0.25}
    | _DELTA_RULE
    | _EXPERTS,
    "deepseek_v4": {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "num_hidden_layers": 3}
    | {"compress_ratios": [0, 4, 128], "sliding_window": 128, "num_key_value_heads": 1, "head_dim": 256}
    | {"qk_rope_head_dim": 64, "q_lora_rank": 96, "o_groups": 2, "o_lora_rank": 160, "hc_mult": 4}
    | {"index_n_heads": 6, "index_head_dim": 128, "index_topk": 96, "num_hash_layers": 1, "swiglu_limit": 10.0}
    | {"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "scoring_func": "sqrtsoftplus"}
    | _EXPERTS,
    "qwen3_vl": {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "text_config": _COMMON | {"head_dim": 64} | _rope(12, 10, 10),
        "vision_config": _VISION,
    },
}


def model(parent, kind="dense", name=None, **changes):
    directory = parent / (name or kind)
    directory.mkdir(parents=True, exist_ok=True)
    common = {} if "text_config" in CONFIGS[kind] else _COMMON
    (directory / "config.json").write_text(json.dumps(common | CONFIGS[kind] | changes))
    return directory


@dataclass
class StandIn:
    checkout: Path
    python: Path

    def install(self, torch="2.10.0"):
        script = Path(__file__).parent / "stand_ins/tensorcast.py"
        # It runs through -c, since the stand-ins' own directory on the path would hide the real torch_npu and others.
        program = f"import runpy, sys; sys.path.append({str(script.parents[1])!r}); "
        program += f"runpy.run_path({str(script)!r}, run_name='__main__')"
        run = shlex.join([sys.executable, "-c", program])
        self.python.write_text(f'#!/bin/sh\n[ "$1" = -c ] && echo {torch} 5.13.1 || exec {run} "$@"\n')
        self.python.chmod(0o755)

    def answers(self, **by_operator):
        """Each keyword is a `tensor_cast` operator, and its value the source and the time of every answer."""
        answers = {f"tensor_cast.{name}.default": answer for name, answer in by_operator.items()}
        (self.checkout / "answers.json").write_text(json.dumps(answers))

    def jobs(self):
        """The tasks that were started since this was last called."""
        log = self.checkout / "jobs.log"
        tasks = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted(set(tasks))


@pytest.fixture
def tensorcast(tmp_path, monkeypatch):
    stand_in = StandIn(tmp_path / "msmodeling", tmp_path / "simulator-python")
    reader = stand_in.checkout / "tensor_cast/performance_model/profiling_database/interpolating_data_source.py"
    reader.parent.mkdir(parents=True)
    reader.touch()
    stand_in.install()
    stand_in.answers()
    monkeypatch.setenv("OPLEDGER_TENSORCAST", str(stand_in.checkout))
    monkeypatch.setenv("OPLEDGER_TENSORCAST_PYTHON", str(stand_in.python))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return stand_in
