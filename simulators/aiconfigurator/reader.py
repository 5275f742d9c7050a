"""aiconfigurator as a reader of exports."""

import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from opledger.core.errors import InputError
from opledger.core.workload import Layout, Point
from opledger.simulators.aiconfigurator.queries import AiConfiguratorQueries
from opledger.simulators.aiconfigurator.tables import ESTIMATED_BYTES, TABLES, systems_directory
from opledger.simulators.common.driver import Driver
from opledger.simulators.common.interface import Export, Installation
from opledger.simulators.exporting.audit import Answer, Habits
from opledger.simulators.exporting.decoder import Model
from opledger.simulators.exporting.reader import Contents, Reader, facts_of
from opledger.simulators.exporting.rows import Rows

# It goes by a model's first architecture, and prices these as the decoders that they are.
_ARCHITECTURES = [f"{name}ForCausalLM" for name in ("Llama", "Qwen2", "Qwen3", "Mixtral", "Qwen3Moe")]


class AiConfigurator(Reader):
    name = title = "aiconfigurator"
    queries, tables = AiConfiguratorQueries, TABLES
    habits = Habits(
        title,
        beyond="extrapolates along its roofline, and still calls that `silicon`",
        above="it raises a row to the roofline of the system's file, so check `mem_bw` and `bfloat16_tc_flops` there",
    )

    def require_known(self, model: Model) -> None:
        if model.config.values.get("architectures") not in [[name] for name in _ARCHITECTURES]:
            raise InputError(f"{model.config.path} must have one of {', '.join(_ARCHITECTURES)} as its architectures")

    def usable(self, rows: Rows) -> Rows:
        """Of ways to route tokens, the simulator takes the model's own power law or else `uniform`."""
        return rows.where(
            lambda work: (
                (work.kind in TABLES or work.kind in ESTIMATED_BYTES)
                and (work.kind != "experts" or rows[work].distribution == "uniform")
            )
        )

    def written(self, contents: Contents) -> Export:
        return systems_directory(contents)

    def answers(
        self, where: Installation, directory: Path, model: Model, layout: Layout, points: Sequence[Point]
    ) -> list[Answer]:
        config = {key: value for key, value in model.config.values.items() if key != "quantization_config"}
        job = {"directory": str(directory), **facts_of(directory, "system", "backend", "version")}
        job |= {"config": json.dumps(config), "layout": asdict(layout), "points": list(map(asdict, points))}
        driver = Driver(self.title, Path(__file__).with_name("driver.py"), self.interpreter(where, sys.executable))
        (steps,) = driver.run(job)
        return [Answer(**step) for step in steps]

    def command(self, where: Installation, directory: Path, model: Model, layout: Layout) -> str:
        workload, facts = model.workload, facts_of(directory, "system", "backend", "version")
        decodes = "decode" in workload.phases
        options = {
            "systems-paths": directory,
            **{"system": facts["system"], "backend": facts["backend"], "backend-version": facts["version"]},
            "model-path": model.config.path.parent.absolute(),
            "estimate-mode": "static_gen" if decodes else "static_ctx",
            "tp-size": layout.tp,
            **{"batch-size": workload.batch.high if decodes else 1, "isl": workload.context.low, "osl": 2},
        }
        if model.decoder.experts:
            sizes = (layout.dp, layout.devices // layout.ep, layout.ep)
            options |= dict(zip(("attention-dp-size", "moe-tp-size", "moe-ep-size"), sizes, strict=True))
        if "quantization_config" in model.config.values:
            options |= {f"{part}-quant-mode": "bfloat16" for part in ("gemm", "kvcache", "fmha", "moe")}
        words = (word for key, value in options.items() for word in (f"--{key}", str(value)))
        return shlex.join(["aiconfigurator", "cli", "estimate", *words])
