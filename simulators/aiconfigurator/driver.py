"""Prices steps in the real aiconfigurator. It runs in that simulator's interpreter, and imports nothing of opledger.

python driver.py JOB ANSWER
"""

import json
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any


def price(directory: str, system: str, config: str, **job: Any) -> list[dict[str, Any]]:
    """Each step's microseconds by operator: as they are, and with the estimates from the bandwidth taken out.

    The simulator adds such estimates to rows too. They vanish in a copy of the system's file that makes them free.
    """
    import yaml

    with tempfile.TemporaryDirectory(dir=".") as scratch:
        bare, model = Path(scratch).absolute(), Path(scratch, "model").absolute()
        model.mkdir()
        (model / "config.json").write_text(config, encoding="utf-8")
        described = yaml.safe_load(Path(directory, f"{system}.yaml").read_bytes())
        described["gpu"] |= {"mem_bw_empirical_scaling_factor": 10**12, "mem_empirical_constant_latency": 0}
        (bare / f"{system}.yaml").write_text(yaml.safe_dump(described), encoding="utf-8")
        (bare / "data").symlink_to(Path(directory, "data"))
        whole, tabled = (_steps(str(systems), system, str(model), **job) for systems in (directory, bare))
    return [{"us": us, "tabled_us": tabled_us} for us, tabled_us in zip(whole, tabled, strict=True)]


def _steps(
    systems: str, system: str, model: str, backend: str, version: str, layout: dict[str, int], points: list[Any]
) -> list[dict[str, float]]:
    from aiconfigurator_core.sdk import config, models, perf_database
    from aiconfigurator_core.sdk.backends.factory import get_backend

    perf_database.set_systems_paths([systems])
    database = perf_database.get_database_view(system, backend, version, database_mode="SILICON", shared_layer=False)
    if database is None:
        raise LookupError(f"it finds no tables for {system}, {backend} and {version}")
    tp, dp, ep = layout["tp"], layout["dp"], layout["ep"]
    sizes = config.ModelConfig(tp_size=tp, attention_dp_size=dp, moe_tp_size=tp * dp // ep, moe_ep_size=ep)
    built, steps = models.get_model(model, sizes, backend), []
    for point in points:
        # The first token of the output comes from the prefill, so a second one makes one decode.
        request = config.RuntimeConfig(batch_size=point["batch"], isl=point["context"], osl=2)
        decode = point["phase"] == "decode"
        summary = get_backend(backend).run_static(built, database, request, "static_gen" if decode else "static_ctx")
        times = summary.get_generation_latency_dict() if decode else summary.get_context_latency_dict()
        steps.append({op: 1000 * float(ms) for op, ms in times.items()})
    return steps


if __name__ == "__main__":
    try:
        answer: dict[str, Any] = {"result": price(**json.loads(Path(sys.argv[1]).read_bytes()))}
    except Exception as error:  # noqa: BLE001  The caller turns any failure of the simulator into one sentence.
        traceback.print_exc()
        answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:300]}
        answer["unfit"] = isinstance(error, ImportError)
    Path(sys.argv[2]).write_text(json.dumps(answer), encoding="utf-8")
