"""A shared store that is unreachable, or that refuses."""

import dataclasses
import itertools
import logging
from types import SimpleNamespace

import pandas as pd
import pytest
from made_up import CPU
from s3_server import ACCESS_KEY, SECRET_KEY
from stored import attempt, contents, measure, measure_and_publish, published, start_run

from opledger.storage import snapshots
from opledger.storage.remote import shared_store
from opledger.storage.remote.bucket import Bucket
from opledger.storage.store import StoreUnreachable
from opledger.tasks.publishing.publish import publish

pytestmark = pytest.mark.services


def test_a_run_outlasts_an_outage_and_its_rows_go_up_with_the_next_command(cable, machine, opledger, s3_store, caplog):
    a = machine("a")
    measure_and_publish(a, {1: 1.0})
    run = start_run(a, 2, 3)
    cable.unplug()
    for tokens in (2, 3):
        run.add(attempt(tokens, 2.0))
        run.record_journaled()
    run.end("finished")
    run.close()
    assert caplog.text.count(f"are safe in {a.root}") == 1
    with pytest.raises(StoreUnreachable):
        a.share(required=True)

    result = opledger("publish", "--store", s3_store, "--json")
    assert (result.status, [finding["check"] for finding in result.json["findings"]]) == (1, ["store"])
    assert opledger("rollback", "--store", s3_store).status == 1
    assert published(a.database) == {1: 1.0}

    caplog.clear()
    assert opledger("mapping", "--stack", CPU, "--store", s3_store).status == 0
    assert "going on with this machine's copy" in caplog.text

    cable.plugged = True
    assert opledger("rollback", "--list", "--store", s3_store).status == 0
    b = machine("b")
    publish(b)
    assert (published(b.database), len(pd.read_parquet(b.measurements))) == ({1: 1.0, 2: 2.0, 3: 2.0}, 3)


def test_a_run_does_not_wait_for_a_hanging_server_after_every_shard(cable, machine, monkeypatch, objects):
    a = machine("a")
    measure(a, {1: 1.0})
    cable.unplug()
    clock = iter([0, 60, 599, 600])
    monkeypatch.setattr(shared_store, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert not a.share()
    cable.plugged = True
    assert (a.share(), objects.under("measurements")) == (False, {})
    assert (a.share(), objects.under("measurements")) == (True, contents(a.measurements))


def test_an_outage_at_any_write_of_a_publication_leaves_a_whole_database(cable, machine, monkeypatch, objects):
    a, reader = machine("a"), machine("reader")
    measure_and_publish(a, {1: 1.0})
    write, outcomes = Bucket.write, set()
    for step in itertools.count():
        writes, old, new = itertools.count(), published(a.database), {1: step + 2.0}

        def cut_after(bucket, *arguments, step=step, writes=writes, **condition):
            etag = write(bucket, *arguments, **condition)
            if next(writes) == step:
                cable.unplug()
            return etag

        with monkeypatch.context() as patch:
            patch.setattr(Bucket, "write", cut_after)
            succeeded = bool(measure_and_publish(a, new))
        if cable.plugged:
            break
        cable.plugged = True
        reader.refresh()
        assert published(reader.database) == (new if succeeded else old)
        outcomes.add(succeeded)
    assert outcomes == {False, True}
    assert len(objects.under("measurements")) == step + 2
    assert objects.under("database") == contents(a.database)


def test_a_write_whose_answer_was_lost_is_not_taken_for_a_rival(machine, monkeypatch, caplog):
    a = machine("a")
    first = measure_and_publish(a, {1: 1.0})
    swap = Bucket.swap

    def twice(bucket, name, *arguments):
        if "probe" not in name:
            swap(bucket, name, *arguments)
        return swap(bucket, name, *arguments)

    monkeypatch.setattr(Bucket, "swap", twice)
    measure_and_publish(a, {1: 2.0})
    assert (snapshots.roll_back(a), caplog.text) == (first, "")
    assert len(pd.read_parquet(machine("b").measurements)) == 2


@pytest.mark.parametrize("wrong", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_explained_and_not_repeated(opledger, s3_store, monkeypatch, wrong):
    monkeypatch.setenv(wrong, "hunter2")
    result = opledger("publish", "--store", s3_store)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert "refuses access" in result.err and "hunter2" not in result.err


def test_a_missing_bucket_is_named(opledger, s3_store):
    result = opledger("publish", "--store", "s3://mistyped/store")
    assert result.status == 2
    assert "has no bucket mistyped" in result.err


def test_credentials_reach_no_log_and_no_file(machine, objects, caplog):
    caplog.set_level(logging.DEBUG)
    a = machine("a")
    run = start_run(a, 1)
    measure(a, {1: 1.0})
    run.end("finished")
    run.close()
    publish(a)
    texts = [caplog.text, repr(a), repr(dataclasses.asdict(a)), repr(contents(a.root)), repr(objects.under("runs"))]
    assert not [text for text in texts if ACCESS_KEY in text or SECRET_KEY in text]
