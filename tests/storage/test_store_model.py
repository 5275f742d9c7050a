"""Runs, imports, retractions, rollbacks, merges and publications in random order, against a reference model."""

import random

import pandas as pd
import pytest
from made_up import A3, clock_at, rows
from stored import measure
from their_database import row, write_database

from opledger.storage import latest
from opledger.storage.location import store_at

STEPS = 45
ACTIONS = ["run", "import", "publish", "retract"] * 2 + ["undo", "rollback", "lift", "merge"]


class Model:
    """One store. A run is whether it was measured, its order of recording, and its time for each size."""

    def __init__(self):
        self.runs, self.retractions, self.lifted, self.clock = {}, {}, set(), 0
        self.current, self.held = None, False

    def tick(self, seconds):
        self.clock = max(seconds * 1000, self.clock + 1)
        return self.clock

    def standing(self):
        return [(run, sizes) for name, (run, sizes) in self.retractions.items() if name not in self.lifted]

    def publish(self):
        if self.held or not self.runs:
            return
        table = {}
        for name, (_, _, times) in sorted(self.runs.items(), key=lambda item: item[1][:2]):
            out = {size for run, sizes in self.standing() if run == name for size in sizes or times}
            table |= {size: (time, name) for size, time in times.items() if size not in out}
        self.current = table

    def merge(self, other):
        self.runs, self.retractions = self.runs | other.runs, self.retractions | other.retractions
        self.lifted, self.clock = self.lifted | other.lifted, max(self.clock, other.clock)


def table_of(store):
    path = store.database / str(A3) / "Add.csv"
    if not store.database.exists():
        return None
    own = rows(path) if path.exists() else []
    return {
        int(each["Input Shapes"].split(",")[0]): (float(each["Average Duration(us)"]), each["Run ID"]) for each in own
    }


@pytest.mark.parametrize("seed", range(4))
def test_what_is_published_is_what_the_model_says(opledger, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(latest, "_INDEXED_ROWS", seed % 2 * 10**6)
    monkeypatch.setattr(latest, "_INDEXED_HISTORY", 0)
    draw, sides = random.Random(seed), [(store_at(tmp_path / name), Model()) for name in "ab"]
    tables = {}
    # No two steps share a second, and the clock jumps both ways.
    for step, seconds in enumerate(draw.sample(range(1_700_000_000, 1_800_000_000), STEPS)):
        (store, model), (other_store, other) = draw.sample(sides, 2)
        action, times = draw.choice(ACTIONS), {size: 100.0 * step + size for size in draw.sample((1, 3, 5, 7), 2)}

        def command(*arguments, store=store):
            return opledger(*arguments, "--store", store.root, "--json").json

        with clock_at(seconds):
            if action == "run":
                model.runs[measure(store, times, A3)] = (True, (model.tick(seconds), step), times)
            elif action == "import":
                added = [row(*[f"bf16[{size},1024]"] * 2, time) for size, time in times.items()]
                run_id = command("import", write_database(tmp_path / str(step), Add=added), "--stack", A3)["run_id"]
                model.runs[run_id] = (False, (model.tick(seconds), step), times)
            elif action in ("retract", "undo") and model.runs:
                run_id = draw.choice(list(model.runs))
                if action == "undo":
                    result = command("retract", run_id, "--undo")
                    model.lifted |= {name for name, (run, _) in model.retractions.items() if run == run_id}
                else:
                    size = draw.choice([None, *model.runs[run_id][2]])
                    result = command("retract", run_id, "--reason", "x", *case_option(store, run_id, size))
                    if result["retraction"]:
                        model.retractions[result["retraction"]] = (run_id, [size] if size else [])
                if result["retraction"]:
                    model.tick(seconds)
                model.publish()
            elif action == "merge" and other.runs:
                command("merge", other_store.root)
                model.merge(other)
            elif action == "rollback" and (earlier := command("rollback", "--list")["history"][:-1]):
                name = draw.choice(earlier)["snapshot"]
                command("rollback", "--to", name)
                model.current, model.held = tables[name], True
            else:
                command(*["rollback", "--lift"] if action == "lift" and model.held else ["publish"])
                model.held &= action != "lift"
                model.publish()
        assert table_of(store) == model.current, f"step {step}: {action}"
        tables[command("rollback", "--list")["snapshot"]] = model.current


def case_option(store, run_id, size):
    ledger = pd.read_parquet(store.measurements)
    own = ledger[(ledger.run_id == run_id) & ledger.input_shapes.str.startswith(f"{size},")]
    return [word for case_id in own.case_id for word in ("--case", case_id)]
