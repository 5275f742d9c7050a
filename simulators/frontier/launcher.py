"""Runs Frontier on the tables beside this file, which opledger has measured. It takes Frontier's own options.

    PYTHONPATH=FRONTIER python launcher.py --replica_config_model_name NAME --replica_config_attn_tensor_parallel_size 2

Frontier knows a device only as a class, so this declares the one in device.json. It writes nothing into this directory.
"""

import json
import os
import sys
from dataclasses import make_dataclass
from pathlib import Path
from typing import Any

_FOREST = "--random_forrest_execution_time_predictor_config"
# A forest answers with the nearest row's time, however far that is. Beyond this factor, the user is told.
_REACH = 1.13


def prepare(directory: Path) -> list[str]:
    """Makes Frontier ready for the export in a directory. Returns options for it, which later ones override."""
    from frontier.config.device_sku_config import BaseDeviceSKUConfig
    from frontier.config.node_sku_config import BaseNodeSKUConfig

    device = json.loads((directory / "device.json").read_bytes())
    name, named = device["name"], {"get_type": staticmethod(lambda: device["name"])}
    declared = (
        (BaseDeviceSKUConfig, ("fp16_tflops", "total_memory_gb")),
        (BaseNodeSKUConfig, ("num_devices_per_node",)),
    )
    for base, keys in declared:
        fields = [(key, float, device[key]) for key in keys]
        # Frontier finds them among the subclasses, which nothing else would keep alive.
        base.measured = make_dataclass(f"Measured{base.__name__}", fields, bases=(base,), namespace=named)
    _read_models_from(directory)
    _predict_on_demand()
    _price_mixed_batches()
    profiling = directory / "data/profiling"
    options = {
        "--replica_config_device": name,
        "--replica_config_network_device": name,
        "--replica_scheduler_config_type": "vllm_v1",
        "--cc_backend_config_type": "vidur",
        "--vidur_cc_backend_config_profiling_data_dir": profiling / "network",
        "--vidur_cc_backend_config_k_fold_cv_splits": 2,
        "--vidur_cc_backend_config_num_training_job_threads": 1,
        f"{_FOREST}_linear_op_input_file": profiling / "compute/{DEVICE}/{MODEL}/linear_op.csv",
        f"{_FOREST}_atten_input_file": profiling / "compute/{DEVICE}/{MODEL}/attention.csv",
        # A few deep trees give each row's own time back, so there is nothing to search for.
        f"{_FOREST}_num_estimators": 5,
        f"{_FOREST}_max_depth": 32,
        f"{_FOREST}_min_samples_split": 2,
        f"{_FOREST}_k_fold_cv_splits": 2,
        f"{_FOREST}_num_training_job_threads": 1,
        # A decode's rows are measured at their batch, so the 10% that Frontier adds for one is in them.
        f"{_FOREST}_attention_decode_batching_overhead_fraction": 0,
        f"{_FOREST}_attention_prefill_batching_overhead_fraction": 0,
    }
    return [word for key, value in options.items() for word in (key, str(value))]


def _read_models_from(directory: Path) -> None:
    """Frontier looks for a model's file below the working directory."""
    from frontier.config.model_config import BaseModelConfig

    create = BaseModelConfig.create_from_name

    def from_export(name: str) -> Any:
        before = Path.cwd()
        os.chdir(directory)
        try:
            return create(name)
        finally:
            os.chdir(before)

    BaseModelConfig.create_from_name = staticmethod(from_export)


class _Predictions(dict[Any, float]):
    """A forest's predictions by their features, each made when it is first asked for."""

    def __init__(self, op: str, forest: Any) -> None:
        self._op, self._forest, self._warned = op, forest, False

    def __contains__(self, key: object) -> bool:
        return isinstance(key, tuple)

    def __missing__(self, key: tuple[float, ...]) -> float:
        import pandas as pd

        rows = self._forest.measured
        asked = pd.Series(key, rows.columns)
        reach = [_REACH ** (2 if name.endswith("_squared") else 1) for name in rows.columns]
        if not self._warned and not ((rows <= asked * reach) & (rows * reach >= asked)).all(axis=1).any():
            self._warned, sizes = True, ", ".join(f"{name} {size}" for name, size in asked.items())
            print(f"warning: {self._op} is not measured near {sizes}, so its time is wrong there", file=sys.stderr)
        self[key] = float(self._forest.predict(pd.DataFrame([asked]))[0])
        return self[key]


def _predict_on_demand() -> None:
    """Frontier tabulates its forests up to some limits, and beyond them fails or, for an all-reduce, takes a formula.

    That one's limit is 100,000 elements, which a few dozen tokens exceed. Its forest also has no option for its depth.
    """
    from frontier.cc_backend.backends.vidur_cc_backend import VidurCCBackend
    from frontier.execution_time_predictor.sklearn_execution_time_predictor import SklearnExecutionTimePredictor

    for owner in (VidurCCBackend, SklearnExecutionTimePredictor):
        owner._train_model = _keeping_rows(owner._train_model)
    VidurCCBackend._get_grid_search_params = lambda _: {"n_estimators": [5]}
    VidurCCBackend._generate_predictions = lambda _, op, forest: _Predictions(op, forest)
    SklearnExecutionTimePredictor._get_model_prediction = lambda _, op, forest, features: _Predictions(op, forest)


def _keeping_rows(train: Any) -> Any:
    def trained(owner: Any, model_name: str, df: Any, feature_cols: list[str], target_col: str) -> Any:
        forest = train(owner, model_name, df, feature_cols, target_col)
        forest.measured = df.dropna(subset=target_col)[feature_cols].drop_duplicates()
        return forest

    return trained


def _price_mixed_batches() -> None:
    """Frontier fails on prefills and decodes in one batch without rows of such. Its decodes cost what they do alone."""
    from frontier.execution_time_predictor.sklearn_execution_time_predictor import SklearnExecutionTimePredictor

    unmixed = SklearnExecutionTimePredictor._get_attention_decode_execution_time

    def decode_time(predictor: Any, batch: Any) -> Any:
        sizes = predictor._get_batch_decode_attention_params(batch)
        mixed = sizes[0] and batch.num_prefill_tokens
        return predictor._predictions["attn_decode"][sizes] if mixed else unmixed(predictor, batch)

    SklearnExecutionTimePredictor._get_attention_decode_execution_time = decode_time


if __name__ == "__main__":
    from frontier.main import main

    sys.argv[1:1] = prepare(Path(__file__).resolve().parent)
    main()
