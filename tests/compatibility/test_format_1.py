"""A store that the first release wrote opens whole, gives the same answers, resumes, and takes new runs."""

import json
import re
import runpy
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import yaml
from made_up import A3, CPU
from pretend import Cluster, found, size, sweep

from opledger.core.case import Case
from opledger.core.stack import Stack
from opledger.storage import ledger
from opledger.storage.schema import SCHEMA
from opledger.storage.store import Store
from opledger.tasks.cluster.survey import survey
from opledger.tasks.config import Configuration
from opledger.tasks.running.run import conditions

FIXTURE = Path(__file__).with_name("format1")
MEASURED = "CPU_x86_64/pytorch/torch2"
COUNT = 59


def parts(store):
    return {path: path.read_bytes() for path in store.glob("measurements/**/*.parquet")}


def tables(database):
    files = (path for path in database.resolve().rglob("*") if path.suffix in (".csv", ".json"))
    return {path.relative_to(database.resolve()).as_posix(): path.read_text() for path in files}


@pytest.fixture
def store(tmp_path):
    """The store, unpacked. No test may change a part of it."""
    with tarfile.open(FIXTURE / "store.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    before = parts(tmp_path / "store")
    yield tmp_path / "store"
    assert before.items() <= parts(tmp_path / "store").items()


def rows_of(store, stack):
    return ledger.read(ledger.parts(Store(store), Stack.parse(str(stack))), SCHEMA.names).to_pandas()


def test_every_row_opens_with_todays_columns_and_its_own_case_id(store):
    rows = pd.concat(rows_of(store, stack) for stack in (A3, CPU, MEASURED))
    assert len(rows) == len(pd.read_parquet(store / "measurements")) == COUNT
    assert [Case.from_json(row).id for row in rows.to_dict("records")] == rows.case_id.tolist()
    assert rows.recorded_at.isna().all()
    stated = rows[["cluster", "sequence", "precedence", "counted_in", "launch", "implementation", "settings"]]
    assert stated.drop_duplicates().to_numpy().tolist() == [["", 0, 0, "", "eager", "catalogue", "{}"]]
    methods = {method.rpartition("-")[0] or method for method in rows[rows.status == "ok"].method}
    assert methods == {"wall_clock-hot", "event-hot", "captured", "adopted"}


def test_the_state_that_was_in_the_reasons_has_its_columns(store):
    rows = rows_of(store, CPU)
    assert rows.remark.value_counts().drop("").to_dict() == {"changed": 2, "accepted": 1, "in_doubt": 7}
    [accepted] = rows[rows.accepted_from != ""].itertuples()
    [repeated] = rows[(rows.run_id == accepted.accepted_from) & (rows.case_id == accepted.case_id)].itertuples()
    assert (repeated.status, repeated.median_us) == ("suspect", accepted.median_us)


def test_publishing_gives_the_same_tables_and_entries(store, opledger):
    result = opledger("publish", "--store", store, "--json")
    assert [each for each in result.json["findings"] if each["severity"] != "info"] == []
    assert tables(store / "database") == tables(store.with_name("published"))
    for stack in (A3, CPU, MEASURED):
        old, new = (
            yaml.safe_load((root / str(stack) / "op_mapping.yaml").read_text())
            for root in (store.with_name("published"), store / "database")
        )
        # The one entry key that has gone since: under it, the newer reader would miss these operators' rows.
        for scheme in ("symmetric", "asymmetric"):
            del old["operator_mappings"][f"tensor_cast.dynamic_quantize_{scheme}.default"]["compute_subcategory"]
        for key, value in old.items():
            assert value.items() <= new[key].items() if isinstance(value, dict) else value == new[key], key


def test_its_snapshots_can_be_queried_reported_and_gone_back_to(store, opledger):
    answer = opledger("query", "Add", "bf16[2,64]; bf16[2,64]", "--stack", CPU, "--store", store, "--json")
    assert answer.json["latency_us"] == 300
    assert opledger("verify", store).status == opledger("report", "--store", store).status == 0
    assert opledger("rollback", "--store", store, "--json").json["snapshot"] == "99593332d790"


def test_its_held_time_can_be_accepted(store, opledger):
    [held] = opledger("accept", "--all", "--store", store, "--json").json["accepted"]
    assert (held["published_us"], held["held_us"]) == (100, 400)
    assert Cluster(store.parent).published() == {1: 150, 2: 300, 3: 400, 4: 100}


def test_any_cluster_goes_on_from_its_history(store):
    cluster = Cluster(store.parent)
    cluster.configure([sweep("Add"), sweep("Mul", range(1, 9))], name="renamed", canary=0)
    levels = {1: 150, 2: 300}

    def as_before(case, *_):
        return levels.get(size(case), 100) if case.kernel_type == "Add" else 100

    # The held case, the crashed one, and the seven that a canary put in doubt.
    assert cluster.run(as_before, incremental=True).needs == {"suspect": 9}
    cluster.configure([sweep("Add")], name="renamed")
    assert not cluster.run(as_before).findings
    assert [each.expected for each in found(cluster.run(lambda *_: 100), "change")] == ["150 us", "300 us"]


def test_the_documented_call_reads_every_column_of_a_mixed_store(store, monkeypatch):
    Cluster(store.parent, [sweep("Sub")]).run()
    assert len(pd.read_parquet(store / "measurements")) == COUNT + 4
    manual = (Path(__file__).parents[2] / "docs/storage.md").read_text(encoding="utf-8")
    monkeypatch.chdir(store.parent)
    Path("opledger-store").symlink_to(store)
    Path("example.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    rows = runpy.run_path("example.py")["ledger"]
    assert (len(rows), list(rows.columns)) == (COUNT + 4, SCHEMA.names)


def test_its_interrupted_run_resumes_and_changes_no_other_answer(store, prefect, opledger):
    # A run resumes only on the machine that began it, so the manifest is made to describe this one.
    [manifest] = (path for path in store.glob("runs/*/manifest.json") if '"running"' in path.read_text())
    here = conditions(survey(Configuration.load(FIXTURE / "config.yaml").select_one(None, None)))
    old = json.loads(manifest.read_text())
    old["provenance"] |= {name: here["provenance"][name] for name in ("device_name", "driver", "libraries")}
    old["provenance"]["environment"] = here["provenance"]["environment"]
    old["limits"]["cache_bytes"] = here["limits"]["cache_bytes"]
    manifest.write_text(json.dumps(old))

    options = "--config", FIXTURE / "config.yaml", "--suite", FIXTURE / "interrupted.yaml", "--store", store
    summary = opledger("run", "--resume", *options, "--json").json
    assert (summary["run_id"], summary["cases"]) == (manifest.parent.name, {"ok": 12})
    before, after = tables(store.with_name("published")), tables(store / "database")
    touched = {name for name in after if after[name] != before.get(name)}
    assert touched == {f"CPU_x86_64/gloo/v2/{name}" for name in ("hcom_reduceScatter_.csv", "origins.json")}
    lines = [set(side["CPU_x86_64/gloo/v2/hcom_reduceScatter_.csv"].splitlines()) for side in (before, after)]
    assert lines[0] < lines[1] and [len(each) for each in lines] == [3, 7]
