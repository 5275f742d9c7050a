"""The index is a cache: whatever happens to a store, reading through it gives what a full scan gives."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import CPU, clock_at, record, record_in_format_1, timed
from stored import add, attempt, start_run

from opledger.storage import latest, ledger
from opledger.storage.store import Store
from opledger.tasks.checking import history
from opledger.tasks.checking.accept import accept, held_back
from opledger.tasks.publishing.publish import publish

TOKENS = st.lists(st.integers(1, 4), min_size=1, max_size=4, unique=True)
DAY = st.integers(1, 3)
EVENT = st.one_of(
    st.tuples(st.just("run"), TOKENS, st.sampled_from(["ok", "suspect"]), st.sampled_from(["hot", "cold"]), DAY),
    st.tuples(st.just("run_elsewhere"), TOKENS, DAY),
    st.tuples(st.just("run_of_format_1"), TOKENS, st.sampled_from(["hot", "cold"]), DAY),
    st.tuples(st.just("capture"), TOKENS, DAY),
    st.tuples(st.just("adopt"), TOKENS, DAY),
    st.tuples(st.just("interrupted_run"), TOKENS, st.booleans()),
    st.tuples(st.just("edit_rules"), st.sampled_from(["hot", "cold"])),
    st.tuples(st.sampled_from(["accept", "lose_the_newest_part", "tear_the_index"])),
)


class Events:
    """Every time that is recorded is a new number, so a wrong row cannot pass for the right one."""

    def __init__(self, store):
        self.store, self._time = store, 0.0

    def _rows(self, tokens, day, **fields):
        self._time += 10
        return [timed(add(each), self._time + each, measured_at_ns=day * 10**14, **fields) for each in tokens]

    def run(self, tokens, status, cache, day, cluster="test"):
        with clock_at(day * 10**5):
            rows = self._rows(tokens, day, status=status, reason="made up", cache=cache)
            record(self.store, CPU, *rows, cluster=cluster)

    def run_elsewhere(self, tokens, day):
        self.run(tokens, "ok", "cold", day, "other")

    def run_of_format_1(self, tokens, cache, day):
        record_in_format_1(self.store, CPU, *self._rows(tokens, day, cache=cache))

    def capture(self, tokens, day):
        record(self.store, CPU, *self._rows(tokens, day, source="profile", timing="kernel"))

    def adopt(self, tokens, day):
        sources = ("database", "profile")
        rows = (self._rows(tokens, day, source=source, precedence=turn) for source in sources for turn in (0, 1))
        record(self.store, CPU, *(row for some in rows for row in some))

    def interrupted_run(self, tokens, resumed):
        """It is killed while writing its second part. A resumed one writes that again."""
        run = start_run(self.store, *tokens)
        for at, each in enumerate(tokens):
            self._time += 10
            run.add(attempt(each, self._time))
            if not at:
                run.record_journaled()
                latest.latest(self.store, CPU)
        (self.store.measurements / str(CPU) / f".{run.id}.9999999999999.parquet.0a1b2c3d").write_bytes(b"PAR1")
        if resumed:
            run.record_journaled()
        run.close()

    def edit_rules(self, cache):
        rules = self.store.rules(CPU)
        rules.mkdir(parents=True, exist_ok=True)
        names = ledger.read(ledger.parts(self.store, CPU), ["method"])["method"].to_pylist()
        (rules / "methods.yaml").write_text("".join([f"Add: {name}" for name in names if cache in name][:1]))
        entry = f"{{kernel_type: Add, tc_input_count: {len(cache) - 2}}}"
        (rules / "overrides.yaml").write_text(f"operator_mappings: {{aten.add.Tensor: {entry}}}")

    def accept(self):
        if ledger.stacks(self.store):
            accept(self.store, held_back(self.store, None, (), ()))

    def lose_the_newest_part(self):
        for part in ledger.parts(self.store, CPU)[-1:]:
            part.unlink()

    def tear_the_index(self):
        for path in self.store.root.glob("index/**/*.parquet"):
            path.write_bytes(path.read_bytes()[:-30])


def answers(store):
    histories = [history.read_histories(store, CPU, cluster) for cluster in ("", "test")]
    return latest.latest(store, CPU).to_pylist(), histories, history.held_rows(store, CPU)


def small_limits():
    """Even a few rows are then folded and indexed."""
    stack = ExitStack()
    stack.enter_context(patch.multiple(latest, _FOLD_ROWS=1, _INDEXED_ROWS=0, _INDEXED_HISTORY=0))
    stack.enter_context(patch.multiple(history, _FOLD_ROWS=1, _INDEXED_ROWS=0))
    return stack


def every_part():
    return patch.object(latest, "_contenders", lambda paths, retractions: (paths, 0))


@settings(max_examples=20)
@given(st.lists(EVENT, min_size=4, max_size=10))
def test_reading_through_the_index_gives_what_a_full_scan_gives(events):
    with TemporaryDirectory() as scratch, patch.object(history, "_WINDOW", 2):
        indexed, scanned = Store(Path(scratch, "indexed")), Store(Path(scratch, "scanned"))
        scanned.root.mkdir()
        for name in ("measurements", "rules"):
            (scanned.root / name).symlink_to(indexed.root / name)
        happenings = Events(indexed)
        for name, *arguments in events:
            with small_limits():
                getattr(happenings, name)(*arguments)
                through_the_index = answers(indexed)
            with every_part():
                assert answers(scanned) == through_the_index
        assert not (scanned.root / "index").exists()
        assert (indexed.root / "index").exists() or not through_the_index[0]
        with small_limits():
            # A new index is built from the parts that may hold a newest row, and from no others.
            assert answers(scanned) == through_the_index
        shutil.rmtree(scanned.root / "index", ignore_errors=True)
        with every_part():
            expected = publish(scanned).snapshot
        assert publish(indexed).snapshot == expected
