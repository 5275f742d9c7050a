"""Telling a run's idle workers from other users of their cards, in what `npu-smi info` lists."""

from types import SimpleNamespace

import pytest
from ascend_host import npu_smi

from opledger.collectors.ascend.npu_health import read_table
from opledger.tasks.cluster import workers as module
from opledger.tasks.cluster.workers import ClusterWorkers

OURS = 41


class Card:
    """One card, and the pool whose worker is on it. The tool lists that worker as `shown_as`, or not at all."""

    def __init__(self, monkeypatch, shown_as):
        self.shown_as, self.others, self.alive, self.dismissals = shown_as, [], True, 0
        self.connections = SimpleNamespace(unlock=lambda: None)
        self.workers = ClusterWorkers(SimpleNamespace(slots={}))
        self.workers._pool = self
        for name in ("device_states", "states_afterwards"):
            monkeypatch.setattr(module, name, self.states)

    def states(self, *_):
        pids = [*([self.shown_as] if self.alive and self.shown_as else []), *self.others]
        return list(read_table(npu_smi(users=[(0, pid, "python") for pid in pids]), [0], "h")), {}

    def residents(self):
        return {"h:npu0": [str(OURS)]} if self.alive else {}

    def dismiss(self):
        self.dismissals += self.alive
        self.alive = False

    def users_after_a_round(self):
        self.alive = True
        return [finding.seen for finding in self.workers.states()[0] if finding.severity == "error"]


@pytest.mark.parametrize(("shown_as", "dismissals"), [(OURS, 0), (None, 0), (90041, 1)], ids=["own", "hidden", "other"])
def test_an_idle_worker_is_no_other_user_and_hides_none(monkeypatch, shown_as, dismissals):
    card = Card(monkeypatch, shown_as)
    assert [card.users_after_a_round() for _ in range(3)] == [[], [], []]
    assert card.dismissals == dismissals
    card.others = [7]
    assert card.users_after_a_round() == ["7"]
