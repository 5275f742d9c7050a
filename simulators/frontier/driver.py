"""Prices steps in the real Frontier. It runs in that simulator's interpreter, and imports nothing of opledger.

python driver.py JOB ANSWER
"""

import json
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

# For each operator, the property of Frontier's ExecutionTime that has its milliseconds in all layers.
_PARTS = {
    "input_layernorm": "attn_norm_time",
    "attn_pre_proj": "attention_pre_proj_time",
    "attn_rope": "attention_rope_execution_time",
    "attn_kv_cache_save": "attention_kv_cache_save_execution_time",
    "attn_decode": "attention_decode_execution_time",
    "attn_prefill": "attention_prefill_execution_time",
    "attn_post_proj": "attention_post_proj_time",
    "attn_all_reduce": "attention_all_reduce_time",
    "post_attention_layernorm": "mlp_norm_time",
    "mlp_up_proj": "mlp_layer_up_proj_execution_time",
    "mlp_act": "mlp_layer_act_execution_time",
    "mlp_down_proj": "mlp_layer_down_proj_execution_time",
    "mlp_all_reduce": "mlp_all_reduce_time",
}


def price(directory: str, model: str, tp: int, points: list[Any]) -> list[dict[str, float]]:
    """Each step's microseconds by operator. What is left of Frontier's total comes as `other`."""
    from frontier.config import SimulationConfig
    from frontier.entities import Batch, Request
    from frontier.simulator import Simulator
    from frontier.types import ClusterType

    # The launcher lies beside this script.
    sys.argv[1:] = import_module("launcher").prepare(Path(directory))
    sys.argv += ["--replica_config_model_name", model, "--replica_config_attn_tensor_parallel_size", str(tp)]
    predictor = Simulator(SimulationConfig.create_from_cli_args())._predictors[ClusterType.MONOLITHIC]
    steps = []
    for point in points:
        decode, context = point["phase"] == "decode", point["context"]
        requests = [Request(0.0, context, 2, context * decode) for _ in range(point["batch"])]
        for request in requests:
            request._is_prefill_complete = decode
        batch = Batch(0, requests, [1 if decode else context] * len(requests), is_moe=False)
        layers = predictor._model_config.num_layers
        times = predictor.predict_stage_execution_time(batch, 0, ClusterType.MONOLITHIC, num_layers=layers)
        parts = {op: 1000 * float(getattr(times, name)) for op, name in _PARTS.items()}
        steps.append(parts | {"other": abs(1e6 * float(times.total_time) - sum(parts.values()))})
    return steps


if __name__ == "__main__":
    job, answer_file = json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2])
    try:
        answer: dict[str, Any] = {"result": price(**job)}
    except Exception as error:  # noqa: BLE001  The caller turns any failure of the simulator into one sentence.
        traceback.print_exc()
        answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:300]}
        answer["unfit"] = isinstance(error, ImportError)
    answer_file.write_text(json.dumps(answer), encoding="utf-8")
