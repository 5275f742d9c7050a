"""Frontier as a reader of exports."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from opledger.core.errors import InputError
from opledger.core.workload import Layout, Point
from opledger.documents.paths import user_path
from opledger.simulators.common.driver import Driver, SimulatorFailed
from opledger.simulators.common.interface import Export, Installation
from opledger.simulators.exporting.audit import Answer, Habits
from opledger.simulators.exporting.decoder import Model
from opledger.simulators.exporting.reader import Contents, Reader
from opledger.simulators.exporting.rows import Rows
from opledger.simulators.exporting.work import ATTENTION, Kind
from opledger.simulators.frontier.queries import FrontierQueries, cache_write_of
from opledger.simulators.frontier.tables import LAUNCHER, MODELS, config_of, profiling_directory

_CHECKOUT_VARIABLE = "OPLEDGER_FRONTIER"
_TABLES: Mapping[Kind, str] = {
    **dict.fromkeys(("product", "normed_projection", "rope", "add_norm", "swiglu"), "linear_op.csv"),
    **dict.fromkeys(("decode", "prefill", "cache_write"), "attention.csv"),
    "all_reduce": "all_reduce.csv",
}


class Frontier(Reader):
    name, title = "frontier", "Frontier"
    queries, tables = FrontierQueries, _TABLES
    habits = Habits(title, beyond="stays flat at the nearest row's time", reach=1.13)

    def require_known(self, model: Model) -> None:
        if model.decoder.experts:
            raise InputError(f"{model.config.path} has experts, and only dense models can be measured for Frontier")

    def usable(self, rows: Rows) -> Rows:
        """It has no batches of prompts, and would take a row of attention without its cache write for a free write."""
        by_engine = rows.by_engine
        return rows.where(
            lambda work: (
                work.kind in _TABLES
                and (work.kind != "prefill" or work.batch == 1)
                and (work.kind not in ATTENTION or by_engine or cache_write_of(work) in rows)
            )
        )

    def written(self, contents: Contents) -> Export:
        return profiling_directory(contents)

    def answers(
        self, where: Installation, directory: Path, model: Model, layout: Layout, points: Sequence[Point]
    ) -> list[Answer]:
        checkout, python = self._installed(where)
        job = {"directory": str(directory), "model": _name_of(directory, model), "tp": layout.tp}
        driver = Driver(self.title, Path(__file__).with_name("driver.py"), python, checkout)
        (steps,) = driver.run(job | {"points": list(map(asdict, points))})
        return [Answer(step, step) for step in steps]

    def command(self, where: Installation, directory: Path, model: Model, layout: Layout) -> str:
        checkout, python = Path("FRONTIER"), "python"
        with suppress(InputError):
            checkout, python = self._installed(where)
        options = {
            "replica_config_model_name": _name_of(directory, model),
            "replica_config_attn_tensor_parallel_size": layout.tp,
            "synthetic_request_generator_config_num_requests": 1,
            "length_generator_config_type": "fixed",
            "fixed_request_length_generator_config_prefill_tokens": model.workload.context.low,
            "fixed_request_length_generator_config_decode_tokens": 1 + ("decode" in model.workload.phases),
        }
        words = (word for key, value in options.items() for word in (f"--{key}", str(value)))
        return f"PYTHONPATH={shlex.quote(str(checkout))} {shlex.join([python, str(directory / LAUNCHER), *words])}"

    def _installed(self, where: Installation) -> tuple[Path, str]:
        if not (named := os.environ.get(_CHECKOUT_VARIABLE) or where.path):
            raise InputError(f"Frontier is needed; set {_CHECKOUT_VARIABLE} to a checkout of it")
        if not ((checkout := user_path(named).absolute()) / "frontier/main.py").is_file():
            raise InputError(f"{checkout} is not a checkout of Frontier: it has no frontier/main.py")
        return checkout, self.interpreter(where, str(checkout / ".venv/bin/python"))


def _name_of(directory: Path, model: Model) -> str:
    """The name under which an export holds a model of these sizes."""
    alike = []
    for path in sorted((directory / MODELS).glob("*.json")):
        with suppress(ValueError):
            alike += [path.stem] * (json.loads(path.read_bytes()) == config_of(model.decoder))
    if not alike:
        raise SimulatorFailed(f"{directory} has no tables for {model.workload.name}")
    own = model.config.path.parent.resolve().name
    return own if own in alike else alike[0]
