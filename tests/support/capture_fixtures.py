"""Fixtures for the tests that read or import profiler captures."""

import os
from pathlib import Path

import pandas as pd
import pytest
from synthetic_capture import STACK, Prof

from opledger.core.stack import Stack
from opledger.storage.location import store_at
from opledger.tasks.importing.capture import import_capture


@pytest.fixture
def prof(tmp_path):
    return Prof(tmp_path / "run" / "PROF_000001")


@pytest.fixture
def recorded_captures():
    if not os.environ.get("OPLEDGER_TEST_DATA"):
        pytest.skip("set OPLEDGER_TEST_DATA to the directory that holds captures/ recorded on Ascend hardware")
    return Path(os.environ["OPLEDGER_TEST_DATA"]) / "captures"


class Importer:
    def __init__(self, root):
        self.store = store_at(root)

    def __call__(self, path, stack=STACK, **options):
        return import_capture(self.store, Stack.parse(stack), path, **options)

    @property
    def ledger(self):
        return pd.read_parquet(self.store.measurements)

    @property
    def total_us(self):
        rows = self.ledger[self.ledger.counted_in == ""]
        return (rows.sample_count * rows.mean_us).sum()


@pytest.fixture
def importer(tmp_path):
    return Importer(tmp_path / "store")
