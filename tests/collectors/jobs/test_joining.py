"""A job's nodes as threads on loopback, with real links and real agents."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
from prefect_site import free_port

from opledger.collectors.jobs import leader
from opledger.collectors.jobs.follower import follow
from opledger.collectors.jobs.leader import Leader
from opledger.collectors.jobs.link import Link, tls_context
from opledger.collectors.jobs.place import Place
from opledger.collectors.launch.hosts import Host, HostConnections
from opledger.core.errors import OpledgerError

SECRET = "a secret of the job"


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setattr(leader, "_LINGER_S", 0.5)
    first = Place(0, 3, "127.0.0.1", free_port())
    with ThreadPoolExecutor() as pool:
        yield (
            first,
            lambda rank, secret=SECRET, **more: pool.submit(follow, replace(first, rank=rank, **more), secret, 60),
        )


def test_nodes_that_start_first_or_last_run_agents_and_end_with_node_0s_status(nodes):
    place, start = nodes
    early = start(2)
    job = Leader(place, SECRET, 600)
    with socket.create_connection((place.master, place.port)) as stranger:
        stranger.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
    late = start(1)
    hosts = [Host(f"n{at}", sys.executable, node=member.node.start) for at, member in enumerate(job.gather())]
    with HostConnections(hosts) as connections:
        assert [ending["log"] for ending in connections.call(hosts, 600, ["echo", "hi"])] == ["hi\n"] * 2
    job.end(1, "a reason")
    assert [each.result() for each in (early, late)] == [(1, "a reason")] * 2


@pytest.mark.parametrize(
    ("secrets", "words"),
    [
        ((SECRET, SECRET, "another"), "node 2 and node 0 have different values of OPLEDGER_JOB_SECRET"),
        ((SECRET, SECRET, ""), "node 2 has no OPLEDGER_JOB_SECRET"),
        (("", SECRET, SECRET), "node 0 has no OPLEDGER_JOB_SECRET"),
    ],
)
def test_a_wrong_or_missing_secret_ends_every_node_with_the_reason(nodes, secrets, words):
    place, start = nodes
    job, others = Leader(place, secrets[0], 600), [start(rank, secrets[rank]) for rank in (1, 2)]
    with pytest.raises(OpledgerError, match=words) as refusal:
        job.gather()
    job.end(1, str(refusal.value))
    assert all(words in str(each.exception() or each.result()) for each in others)


def test_a_late_node_is_a_lost_host_and_is_sent_away_as_are_those_that_do_not_fit(nodes):
    place, start = nodes
    job = Leader(replace(place, size=2), SECRET, 0.01)
    (member,) = job.gather()
    with HostConnections([host := Host("node1", "python", node=member.node.start)]) as connections:
        assert "node1: it did not join within 0.01 s" in connections.lost(host)
    assert "the job went on" in start(1, size=2).result()[1]
    assert "counts 3 nodes in the job, and node 0 counts 2" in start(1).result()[1]
    job.end(0, "")


def test_a_link_shows_neither_secret_nor_message_and_breaks_when_a_byte_is_altered():
    carried, altering = [], threading.Event()

    def relay(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                carried.append(data)
                sink.sendall(data[:-1] + bytes([data[-1] ^ altering.is_set()]))

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        ends = [(socket.create_connection(server.getsockname()), server.accept()[0]) for _ in range(2)]
        for source, sink in ((ends[0][1], ends[1][1]), (ends[1][1], ends[0][1])):
            threading.Thread(target=relay, args=[source, sink], daemon=True).start()
        first, second = pool.map(lambda rank: Link(ends[rank][0], tls_context(SECRET, not rank), rank), (0, 1))
    first.send("start", b"a private word")
    assert second.receive()["payload"] == b"a private word"
    assert not [each for each in (SECRET.encode(), b"private") if each in b"".join(carried)]
    altering.set()
    first.send("start", b"another")
    with pytest.raises(OSError, match=r"(?i)bad.record|decryption"):
        second.receive()
    for link in (first, second):
        link.end()


def test_a_node_that_was_sent_away_is_not_said_to_be_late(nodes):
    place, start = nodes
    job = Leader(replace(place, size=2), SECRET, 0.01)
    start(1).result()
    assert "counts 3 nodes in the job" in job.gather()[0].node.gone
    job.end(0, "")
