"""Setting up real runs, and reading what they left."""

import sys
from pathlib import Path

import pandas as pd
import psutil
import yaml

COMMAND = [sys.executable, "-m", "opledger"]
FAULTY = str(Path(__file__).with_name("faulty_operators.py"))
# No test may depend on how quiet the machine is.
PATIENT = {"max_spread": "off", "max_uncertainty": "off", "max_sampling_time": 0.05, "cache": "hot", "repeats": 1}


def add(size):
    return {"kernel": "Add", "inputs": f"fp32[{size}]; fp32[{size}]"}


def faulty(kernel):
    return {"kernel": kernel, "inputs": "fp32[64]"}


def run_options(directory, operators=(), collectives=(), cluster=None, **measure):
    """Writes a suite and a configuration. Returns the options that run them into directory/store."""
    suite = {"plugins": FAULTY, "operators": list(operators), "collectives": list(collectives)}
    config = {"clusters": {"test": cluster or {"device": "cpu"}}, "measure": PATIENT | measure, "suites": "suite.yaml"}
    config["history"] = {"check": False}
    for name, content in (("suite", suite), ("config", config)):
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(content))
    return ["--config", str(directory / "config.yaml"), "--store", str(directory / "store"), "--json"]


def read_ledger(directory):
    return pd.read_parquet(directory / "store/measurements")


def waiting_ranks(cues):
    """The processes of WaitsForCue, by rank, once both have reached it."""
    files = sorted(cues.glob("*.pid"))
    return [psutil.Process(int(path.stem.split("-")[1])) for path in files] if len(files) == 2 else None
