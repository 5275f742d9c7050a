"""Real runs of custom kernels, and what they left."""

import io
import json
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import yaml
from runs import PATIENT, read_ledger

from opledger.cli.main import main
from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.case import Case
from opledger.core.tensors import parse_specs

DOUBLES = Path(__file__).parent / "doubles"
EXAMPLE = Path(__file__).parents[4] / "examples/softplus.yaml"
PYASC, PYPTO = (f"opledger.collectors.operators.custom.{name}" for name in ("pyasc_unary", "pypto_hazards"))
CATALOGUE = load_catalogue([PYASC, PYPTO])


def case(kernel, inputs, **attrs):
    return CATALOGUE[kernel].complete(Case.of(kernel, parse_specs(inputs), (), attrs))


def entry(kernel, inputs, **attrs):
    return {"kernel": kernel, "inputs": inputs, "attrs": attrs}


@dataclass
class Outcome:
    directory: Path
    status: int
    summary: dict
    ledger: pd.DataFrame

    def row(self, kernel):
        (row,) = self.ledger[self.ledger.kernel_type == kernel].itertuples()
        return row

    def kept(self, row, name):
        return (self.directory / "store/runs" / row.run_id / "kernels" / row.case_id / name).read_text()

    def published(self):
        return {path.stem for path in (self.directory / "store/database").glob("*/*/*/*.csv")}


def run(directory, *suites, cluster=None, **measure):
    """`opledger run` on one device. A suite is a name, a path or its content."""
    options = ["--config", directory / "config.yaml", "--store", directory / "store", "--json"]
    for index, suite in enumerate(suites):
        if isinstance(suite, dict):
            (directory / f"suite{index}.yaml").write_text(yaml.safe_dump(suite))
        options += ["--suite", directory / f"suite{index}.yaml" if isinstance(suite, dict) else suite]
    cluster = {"device": "cpu", "devices": [0]} | (cluster or {})
    config = {"clusters": {"test": cluster}, "measure": PATIENT | {"cache": "hot"} | measure}
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    # In this process, like the `opledger` fixture, which a fixture that several tests share cannot use.
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as out:
        patch.setattr(sys, "argv", ["opledger", "run", *map(str, options)])
        with pytest.raises(SystemExit) as ending:
            main()
    assert "run_id" in out.getvalue(), out.getvalue()
    return Outcome(directory, ending.value.code, json.loads(out.getvalue()), read_ledger(directory))
