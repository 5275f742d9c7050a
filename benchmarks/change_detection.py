"""Counts the planted changes that the history checks catch, and their false alarms, on seeded histories.

python benchmarks/change_detection.py
python benchmarks/change_detection.py --shared-drift 0 --case-drift 0 --tails inf --disturbed 0    # normal noise only
python benchmarks/change_detection.py --nights 365 --cases 20000    # also shows what reading a year costs

Every made-up time is the case's true time with three kinds of noise, whose sizes are assumed and not measured:

- Drift lasts a whole night, so measuring again does not remove it. One part is shared by cases, and one is the case's.
  Each shard of 1,000 cases has its own shared drift, so that the figures do not rest on a single night's draw.
- Each attempt has independent noise with heavy tails.
- A few attempts are disturbed and take much longer. A disturbance may last into the case's next attempt.

The histories hold one unreviewed attempt a night. They go into a real ledger and are read back as a run reads them. On
the last night one case in ten is 15% slower or faster, and the product's review decides what to measure again and what
to report. A change is caught if it is confirmed and published. A false alarm is a case without a planted change that is
reported as changed or held back as suspect, even if it has drifted.
"""

import argparse
import math
import tempfile
import time
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa

from opledger.collectors.launch.attempt import Attempt
from opledger.core.case import Case
from opledger.core.measurement import Measurement, Provenance
from opledger.core.stack import Stack
from opledger.core.statistics import Statistics
from opledger.core.tensors import TensorSpec
from opledger.storage import ledger
from opledger.storage.location import store_at
from opledger.storage.store import Store
from opledger.tasks.checking.attempts import Limits
from opledger.tasks.checking.curves import Curves
from opledger.tasks.checking.history import read_histories
from opledger.tasks.checking.review import Review, ReviewContext, history_finding
from opledger.tasks.config_schema import HistorySettings
from opledger.tasks.planning.plan import PlannedCase

STACK = Stack.parse("CPU_made_up/pytorch/torch2.13.0")
# The cases that are reviewed together, and that share their drift.
SHARD = 1000
# The correlation of drift from one night to the next. At 0 every night is new, and at 1 nothing drifts.
DRIFT_MEMORY = 0.7
# A disturbed attempt takes between these multiples of its time, uniformly in the logarithm.
DISTURBANCE = (1.1, 2.0)
# The probability that a disturbance also hits the case's next attempt of that night, with a new size.
DISTURBANCE_LASTS = 0.25


class Noise:
    """Draws the factors by which measured times differ from true ones. See `main` for the settings."""

    def __init__(self, settings: argparse.Namespace, random: np.random.Generator) -> None:
        self._settings, self._random = settings, random
        self._drift = self._new_drift()
        self._disturbed = np.zeros(settings.cases, bool)

    def next_night(self) -> None:
        self._drift = DRIFT_MEMORY * self._drift + math.sqrt(1 - DRIFT_MEMORY**2) * self._new_drift()
        self._disturbed[:] = False

    def attempt(self, cases: np.ndarray) -> np.ndarray:
        """The factors of one more attempt tonight at each of the cases with these indices."""
        settings, random, count = self._settings, self._random, len(cases)
        if math.isinf(settings.tails):
            scatter = random.standard_normal(count)
        else:
            scatter = random.standard_t(settings.tails, count) * math.sqrt(1 - 2 / settings.tails)
        chance = np.where(self._disturbed[cases], DISTURBANCE_LASTS, settings.disturbed)
        self._disturbed[cases] = random.random(count) < chance
        delay = self._disturbed[cases] * random.uniform(*np.log(DISTURBANCE), count)
        return np.exp(self._drift[cases] + settings.noise * scatter + delay)

    def _new_drift(self) -> np.ndarray:
        count = self._settings.cases
        shared = self._random.normal(0, self._settings.shared_drift, math.ceil(count / SHARD))
        return shared.repeat(SHARD)[:count] + self._random.normal(0, self._settings.case_drift, count)


def add_night(store: Store, template: pa.Table, night: int, times_us: np.ndarray) -> None:
    run_id = f"night{night:04d}"
    changes = {"run_id": [run_id] * len(template), "measured_at": [night * 86400 * 10**9] * len(template)}
    for name, values in (changes | {"median_us": times_us}).items():
        field = template.schema.field(name)
        template = template.set_column(template.column_names.index(name), field, pa.array(values, field.type))
    ledger.append(store, STACK, run_id, template)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default, meaning in (
        ("cases", 50_000, "how many cases there are"),
        ("nights", 10, "the length of their histories"),
        ("noise", 0.03, "the standard deviation of log time from attempt to attempt"),
        ("tails", 4.0, "that noise's degrees of freedom in Student's t, above 2; inf makes it normal"),
        ("shared-drift", 0.02, "the standard deviation of the drift in log time that cases share"),
        ("case-drift", 0.01, "the standard deviation of each case's own drift in log time"),
        ("disturbed", 0.02, "the share of attempts that a disturbance hits"),
        ("change", 0.15, "the relative size of the planted changes"),
        ("seed", 0, "the seed of every draw"),
    ):
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"{meaning} (default {default})")
    arguments = parser.parse_args()
    random, count = np.random.default_rng(arguments.seed), arguments.cases
    cases = [Case.of(f"Kernel{index % 20}", [TensorSpec((index + 1,), "bf16")]) for index in range(count)]
    true_us = np.exp(random.uniform(1, 8, count))
    noise = Noise(arguments, random)

    with tempfile.TemporaryDirectory() as directory:
        store, seen = store_at(directory), Statistics.of([1.0])
        rows = [Measurement(case, "ok", 0, statistics=seen, timing="event", operator_version=1) for case in cases]
        template = ledger.to_table(STACK, "", rows, Provenance())
        reading = []
        for night in range(1, arguments.nights + 1):
            add_night(store, template, night, true_us * noise.attempt(np.arange(count)))
            noise.next_night()
            if night >= arguments.nights - 1:
                started = time.perf_counter()
                histories = read_histories(store, STACK)
                reading.append(time.perf_counter() - started)

    factors = random.choice([1, 1 + arguments.change, 1 - arguments.change], count, p=[0.9, 0.05, 0.05])
    tonight_us, index_of = true_us * factors, {case.id: index for index, case in enumerate(cases)}
    context = ReviewContext(
        HistorySettings(), Limits(0.25, 0.5, None, 0), (1,), {"device": 0}, histories, Curves(lambda: cases)
    )
    attempts: dict[str, list[Attempt]] = defaultdict(list)
    outcomes: Counter[tuple[float, str]] = Counter()
    for start in range(0, count, SHARD):
        shard = [PlannedCase(case) for case in cases[start : start + SHARD]]
        while wanted := (review := Review(shard, attempts, context)).wanted():
            indices = np.array([index_of[planned.case.id] for planned in wanted])
            for planned, time_us in zip(wanted, tonight_us[indices] * noise.attempt(indices), strict=True):
                attempts[planned.case.id].append(
                    Attempt(planned.case.id, "ok", rank_samples_us=[[time_us]], timing="event", place="device")
                )
        for planned, factor in zip(shard, factors[start:], strict=False):
            finding = history_finding(review.measurement(planned), context)
            outcomes[factor, finding.check if finding else ""] += 1

    print(f"{count} cases, {arguments.nights} nights of history, {arguments.noise:.0%} noise")
    for factor in (1 + arguments.change, 1 - arguments.change):
        planted, caught = (factors == factor).sum(), outcomes[factor, "change"]
        held = outcomes[factor, "suspect"]
        print(f"{factor - 1:+.0%}: caught {caught} of {planted} ({caught / planted:.1%}); {held} more held back")
    unchanged, alarms = (factors == 1).sum(), outcomes[1, "change"] + outcomes[1, "suspect"]
    print(f"false alarms: {alarms} of {unchanged} ({1000 * alarms / unchanged:.2f} in 1,000)")
    print(f"  {outcomes[1, 'change']} were reported as changed, and {outcomes[1, 'suspect']} held back")
    repeats = sum(len(attempts[case.id]) - 1 for case, factor in zip(cases, factors, strict=True) if factor == 1)
    print(f"further measurements of unchanged cases: {repeats / unchanged:.1%}")
    print(f"reading history: {reading[0]:.1f} s without an index, {reading[-1]:.1f} s on the next night")


if __name__ == "__main__":
    main()
