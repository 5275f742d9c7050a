"""The product as a user gets it: built into a wheel, and run outside the checkout on the default suite."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from made_up import rows
from runs import COMMAND

from opledger.core.collective import KERNEL_TYPES

CHECKOUT = Path(__file__).parents[2]
FOLDERS = ("cli", "collectors", "core", "deployments", "documents", "flows", "simulators", "storage", "tasks")
DENSE = {
    *("MatMulV2", "BatchMatMulV2", "QuantBatchMatmulV3", "RmsNorm", "AddRmsNormBias", "SwiGlu", "Add", "Mul"),
    *("GatherV2", "Index", "_triton_rope", "ReshapeAndCacheNdKernel", "FusedInferAttentionScore"),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for folder in ("api", *FOLDERS):
        shutil.copytree(CHECKOUT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", site, source], check=True)
    return site


@pytest.fixture(scope="module")
def first_run(site, tmp_path_factory):
    """On Prefect's embedded server, with an empty home."""
    home = tmp_path_factory.mktemp("user")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    env |= {"PYTHONPATH": str(site), "PREFECT_HOME": str(home / "prefect")}
    (home / "brief.yaml").write_text("measure: {max_sampling_time: 0.05, max_spread: off}")
    command = [site / "bin/opledger", "run", "--config", "brief.yaml", "--json"]
    done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    store = home / "opledger-store"
    return json.loads(done.stdout), pd.read_parquet(store / "measurements"), store


def test_the_wheel_holds_every_file_and_nothing_under_a_generic_name(site):
    def files(root):
        paths = (path for folder in FOLDERS for path in (root / folder).rglob("*") if path.is_file())
        return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}

    assert files(site / "opledger") == files(CHECKOUT)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "opledger"}


def test_help_imports_neither_prefect_nor_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "opledger.cli.main" in imported
    assert not imported & {"prefect", "torch", "pandas"}


def test_it_measures_a_dense_models_operators_and_the_four_collectives(first_run):
    summary, ledger, store = first_run
    assert set(ledger.kernel_type) == DENSE | set(KERNEL_TYPES.values())
    assert set(ledger.status) <= {"ok", "noisy"}
    assert sum(summary["cases"].values()) == len(ledger) == ledger.case_id.nunique()
    assert set(ledger.run_id) == {summary["run_id"]}
    assert summary["database"] == str(store / "database" / summary["stack"])


def test_the_ledger_keeps_samples_and_provenance(first_run):
    for row in first_run[1].itertuples():
        assert len(row.samples_us) == row.sample_count
        assert row.median_us == pytest.approx(pd.Series(row.samples_us).median())
        assert all((row.device_name, row.driver, row.timing, row.opledger_version))
        assert row.cache in ("hot", "cold")
        assert "torch" in json.loads(row.libraries)


def test_a_collective_reports_no_ranks_waiting_in_each_dtype(first_run):
    ledger = first_run[1]
    collectives = ledger[ledger.kernel_type.str.startswith("hcom_")]
    assert collectives.groupby("kernel_type").input_dtypes.nunique().tolist() == [4] * 4
    for row in collectives.itertuples():
        assert list(row.ranks) == [0, 1]
        assert 0 < row.median_us <= min(row.rank_median_us)
        assert 0 < row.bus_bandwidth_gb_s <= row.algorithm_bandwidth_gb_s


def test_the_database_holds_the_ledgers_medians(first_run):
    summary, ledger, _ = first_run
    good = ledger[(ledger.kernel_type == "MatMulV2") & (ledger.status == "ok")]
    published = rows(Path(summary["database"], "MatMulV2.csv"))
    assert {row["Input Shapes"]: float(row["Average Duration(us)"]) for row in published} == pytest.approx(
        dict(zip(good.input_shapes, good.median_us, strict=True)), abs=1e-6
    )
    mapping = yaml.safe_load(Path(summary["database"], "op_mapping.yaml").read_text())
    assert len(list(Path(summary["database"], mapping["communication_data_ref"]).glob("hcom_*.csv"))) == 4


def test_the_database_verifies_and_publishing_again_changes_nothing(first_run, opledger):
    summary, _, store = first_run
    assert opledger("verify", summary["database"], "--json").json["ok"]
    assert opledger("publish", "--store", store, "--json").json["snapshot"] == summary["snapshot"]
