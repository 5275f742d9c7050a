"""Stores with a history of nights, and reading the report that is written of them."""

import json
from datetime import datetime, timedelta, timezone
from html.parser import HTMLParser
from uuid import uuid4
from xml.etree.ElementTree import TreeBuilder

from made_up import A3

from opledger.core.measurement import Provenance
from opledger.storage import ledger, retractions
from opledger.storage.location import store_at
from opledger.storage.runs import RunDirectory
from opledger.storage.workloads import reference_steps
from opledger.storage.workloads.reference_steps import Call, ReferenceStep
from opledger.tasks.publishing.publish import publish
from opledger.tasks.report import write_report


def id_of(days_ago):
    return f"{datetime.now(timezone.utc) - timedelta(days=days_ago):%Y%m%dT%H%M%S%f}"[:-3] + f"-{uuid4().hex[:6]}"


class Nights:
    """A store that is published after each thing that happens to it."""

    def __init__(self, root):
        self.root, self.store = root, store_at(root)

    def run(self, days_ago, *measurements, stack=A3, torch="2.9.0", kind="run", cluster="lab", findings=(), **env):
        directory = RunDirectory(self.store.runs / id_of(days_ago))
        provenance = Provenance(libraries={"torch": torch}, environment=env, grid=(48, 8, 2))
        rows = ledger.to_table(stack, directory.id, measurements, provenance, cluster)
        ledger.append(self.store, stack, directory.id, rows)
        manifest = {"kind": kind, "state": "finished", "cluster": cluster, "stack": str(stack)}
        directory.write("manifest", manifest | {"limits": {"max_spread": 0.2, "peak": None}})
        directory.add_findings(findings)
        publish(self.store)
        return directory.id

    def retract(self, days_ago, run_id, reason="a noisy neighbour"):
        retraction = retractions.Retraction(run_id, reason, id=id_of(days_ago))
        retractions.append(self.store, A3, retraction)
        publish(self.store)
        return retraction.id

    def step(self, workload, calls, unanswered=None, stack=A3):
        """`calls` are each a measurement of a case, the case's launches and its share."""
        step = ReferenceStep(workload, "decode", [Call(each.case, *rest) for each, *rest in calls], unanswered or {})
        reference_steps.save(self.store, stack, [step])

    def page(self, *findings):
        write_report(self.store, self.root / "report.html", findings)
        return Written(self.root / "report.html")


class Written(HTMLParser):
    """A page as a tree, without running its script."""

    def __init__(self, path):
        super().__init__()
        self.path, self.source, self._builder = path, path.read_text(encoding="utf-8"), TreeBuilder()
        self.feed(self.source)
        self.tree = self._builder.close()
        self.verdict = self.tree.find(".//h1").text

    def handle_starttag(self, tag, attrs):
        self._builder.start(tag, dict(attrs))
        if tag in ("meta", "link"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        self._builder.end(tag)

    def handle_data(self, data):
        self._builder.data(data)

    def part(self, ending):
        """The first element whose id ends so."""
        return next(each for each in self.tree.iter() if each.get("id", "").endswith(ending))

    def text(self, ending):
        return text_of(self.part(ending))

    def rows(self, key, within=None):
        """Each row of a table: the text of its first cell, and then each cell's exact figure, or else its text."""
        table = (self.part(within) if within else self.tree).find(f".//div[@data-key='{key}']")
        return [
            [float(cell.get("data-value")) if "data-value" in cell.attrib else text_of(cell) for cell in row]
            for row in ([] if table is None else table.findall(".//tbody/tr"))
        ]

    def chart(self, key, within=None):
        return json.loads(
            (self.part(within) if within else self.tree).find(f".//figure[@data-key='{key}']/script").text
        )

    @property
    def tiles(self):
        return {tile[1].text: int(tile[0].text) for tile in self.tree.find(".//dl")}


def text_of(element):
    return " ".join(" ".join(element.itertext()).split())
