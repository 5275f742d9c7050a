"""The commands themselves on a shared store, each machine with a working copy of its own."""

from pathlib import Path

import pandas as pd
import pytest
from runs import add, run_options
from s3_server import ACCESS_KEY, SECRET_KEY
from stored import contents

pytestmark = pytest.mark.services


def test_a_run_during_an_outage_is_published_elsewhere_and_pulled(
    cable, machine, opledger, prefect, s3_store, tmp_path
):
    from prefect.client.orchestration import get_client

    options = [*run_options(tmp_path, [add(64), add(128)]), "--store", s3_store]
    cluster = machine("cluster")
    cable.unplug()
    run = opledger("run", *options)
    assert (run.status, run.json["cases"], run.json["database"]) == (1, {"ok": 2}, None)
    assert [finding["check"] for finding in run.json["findings"] if finding["severity"] == "error"] == ["store"]
    assert f"are safe in {cluster.root}" in run.err

    cable.plugged = True
    assert opledger("rollback", "--list", "--store", s3_store).status == 0
    office = machine("office")
    assert list(pd.read_parquet(office.measurements).run_id) == [run.json["run_id"]] * 2
    (database,) = opledger("publish", "--store", s3_store, "--json").json["databases"]
    pulled = opledger("pull", "--stack", run.json["stack"], "db", "--store", s3_store, "--json").json["database"]
    assert len(pd.read_csv(f"{pulled}/Add.csv")) == 2
    assert contents(Path(pulled)) == contents(Path(database))

    with get_client(sync_client=True) as client:
        recorded = repr([each.parameters for each in client.read_flow_runs()])
    assert not [text for text in (recorded, repr(contents(cluster.root))) if ACCESS_KEY in text or SECRET_KEY in text]
