"""A run's hold on its cluster: the connections to the hosts, the devices' locks, and the workers between rounds."""

import math
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace

from opledger.collectors.launch.hosts import Host, HostConnections, Slot
from opledger.collectors.launch.pool import WorkerPool
from opledger.core.finding import Finding, passed
from opledger.tasks.cluster.devices import device_states, occupy, states_afterwards, worker_settings
from opledger.tasks.cluster.survey import ProbedCluster, survey
from opledger.tasks.config import ClusterConfig

# The checks that find another user on a card. An error names a process, and a warning the memory that is in use.
_BUSY = ("npu-busy", "gpu-busy")


class ClusterWorkers:
    """Keeps hosts connected, devices locked and workers alive from a run's first round until `close`."""

    def __init__(self, site: ProbedCluster) -> None:
        self.site = site
        self._stack = ExitStack()
        self._pool: WorkerPool | None = None
        self._locked: set[Host] = set()
        # Whether the vendor's tool numbers processes otherwise than the workers do, as it may in a container.
        self._renumbered = False

    def pool(self, plugins: Sequence[str]) -> WorkerPool:
        """The pool of workers that have these plugins. The first call connects to the hosts."""
        settings = worker_settings(self.site, plugins)
        if self._pool is None or self._pool.settings != settings:
            self.close()
            hosts = [slot.host for slot in self.site.slots.values()]
            connections = HostConnections([host for host in hosts if host not in self.site.lost], plugins)
            self._pool = WorkerPool(self._stack.enter_context(connections), settings)
        return self._pool

    def start_early(self, plugins: Sequence[str]) -> None:
        """Starts the workers that most runs need first. They take no lock and open no device until they get cases."""
        pool = self.pool(plugins)
        pool.connections.open_locks([slot for slot in self.site.slots.values() if slot.host not in self.site.lost])
        pool.start_early(self.site.operator_slots())

    @property
    def _slots(self) -> list[Slot]:
        return [slot for slot in self.site.slots.values() if slot.host in self._locked]

    def occupy(self, hosts: Collection[Host], until: float = math.inf) -> list[Finding]:
        """Locks all of the cluster's devices on these hosts, so that a neighbour's work cannot disturb a timing.

        Returns the warnings about those that it had not yet locked, and raises UnfitDevices for any error.
        """
        assert self._pool
        if self._locked.issuperset(hosts):
            return []
        # Locks are taken in one order, or two runs could each wait for the other.
        wanted = self._locked.union(hosts)
        if self._locked:
            self.release()
        self._locked = wanted
        return occupy(self._pool.connections, self.site, self._slots, until)

    def states(self) -> tuple[list[Finding], dict[str, int]]:
        """The findings about the locked devices after a round, and their clocks. An error voids the round's times.

        An idle worker shows as a user of its card. Where it is in doubt whether a user is one of ours, the workers are
        ended and the cards are asked again.
        """
        assert self._pool
        connections, residents = self._pool.connections, self._pool.residents()
        if residents:
            findings, clocks = device_states(connections, self.site, self._slots)
            if passed(others := self._of_others(findings, residents)):
                return others, clocks
            self._pool.dismiss()
        findings, clocks = states_afterwards(connections, self.site, self._slots)
        if not passed(findings):
            # The next round then locks and checks the devices anew.
            self.release()
        elif residents:
            self._renumbered |= any(each.check in _BUSY and each.seen for each in others)
        return findings, clocks

    def _of_others(self, findings: Sequence[Finding], residents: dict[str, list[str]]) -> list[Finding]:
        """The findings without those that our idle workers explain."""
        users = Counter(each.place for each in findings if each.check in _BUSY and each.seen)

        def is_ours(finding: Finding) -> bool:
            own = residents.get(finding.place, ()) if finding.check in _BUSY else ()
            counted = self._renumbered and users[finding.place] == len(own)
            return bool(own) and (finding.severity == "warning" or finding.seen in own or counted)

        return [finding for finding in findings if not is_ours(finding)]

    def release(self) -> None:
        """Ends the workers and unlocks the devices. The hosts stay connected."""
        if self._pool:
            self._pool.dismiss()
            self._pool.connections.unlock()
        self._locked = set()

    def finish(self) -> list[Finding]:
        """Ends the workers in good order. Returns warnings of any user whose memory theirs had hidden."""
        findings: list[Finding] = []
        if self._pool and self._pool.residents():
            self._pool.dismiss()
            findings, _ = states_afterwards(self._pool.connections, self.site, self._slots)
        self.close()
        # Each round's times have passed their own check, so whatever shows now came after them.
        return [replace(finding, severity="warning") for finding in findings]

    def close(self) -> None:
        """Hangs up, upon which each host's agent kills what it started and gives up the locks."""
        self._stack.close()
        self._pool, self._locked = None, set()


class HeadStart:
    """Surveys a cluster and starts its first workers in the background, while the caller starts Prefect."""

    # Prefect stores a flow's parameters, and this keeps it from looking inside.
    __slots__ = ("_future",)

    def __init__(self, target: ClusterConfig, plugins: Sequence[str]) -> None:
        self._future: Future[ClusterWorkers] = Future()
        threading.Thread(target=self._start, args=[target, plugins], daemon=True).start()

    def _start(self, target: ClusterConfig, plugins: Sequence[str]) -> None:
        try:
            workers = ClusterWorkers(survey(target))
            workers.start_early(plugins)
        except Exception as error:  # noqa: BLE001
            self._future.set_exception(error)
        else:
            self._future.set_result(workers)

    def workers(self) -> ClusterWorkers:
        """Waits for the start, and raises any error that it met."""
        return self._future.result()

    def close(self) -> None:
        """Hangs up now, or once the start has ended, without waiting for that."""
        self._future.add_done_callback(lambda future: None if future.exception() else future.result().close())
