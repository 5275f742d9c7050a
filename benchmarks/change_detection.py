"""Counts the planted changes that the history checks catch, and their false alarms, on seeded histories.

python benchmarks/change_detection.py
python benchmarks/change_detection.py --nights 365 --cases 20000    # also shows what reading a year costs

Every made-up time is the case's true time with independent log-normal noise. The histories go into a real ledger and
are read back as a run reads them. On the last night one case in ten is 15% slower or faster, and the product's review
decides what to measure again and what to report. A change is caught if it is confirmed and published. A false alarm is
an unchanged case that is reported as changed or held back as suspect.
"""

import argparse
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
from opledger.tasks.config import HistorySettings
from opledger.tasks.planning.plan import PlannedCase

STACK = Stack.parse("CPU_made_up/pytorch/torch2.13.0")
SHARD = 1000


def add_night(store: Store, template: pa.Table, night: int, times_us: np.ndarray) -> None:
    run_id = f"night{night:04d}"
    changes = {"run_id": [run_id] * len(template), "measured_at": [night * 86400 * 10**9] * len(template)}
    for name, values in (changes | {"median_us": times_us}).items():
        field = template.schema.field(name)
        template = template.set_column(template.column_names.index(name), field, pa.array(values, field.type))
    ledger.append(store, STACK, run_id, template)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("cases", 50_000), ("nights", 10), ("noise", 0.03), ("change", 0.15), ("seed", 0)):
        parser.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args()
    random, count = np.random.default_rng(arguments.seed), arguments.cases
    cases = [Case.of(f"Kernel{index % 20}", [TensorSpec((index + 1,), "bf16")]) for index in range(count)]
    true_us = np.exp(random.uniform(1, 8, count))

    with tempfile.TemporaryDirectory() as directory:
        store, seen = store_at(directory), Statistics.of([1.0])
        rows = [Measurement(case, "ok", 0, statistics=seen, timing="event", operator_version=1) for case in cases]
        template = ledger.to_table(STACK, "", rows, Provenance())
        reading = []
        for night in range(1, arguments.nights + 1):
            add_night(store, template, night, true_us * random.lognormal(0, arguments.noise, count))
            if night >= arguments.nights - 1:
                started = time.perf_counter()
                histories = read_histories(store, STACK)
                reading.append(time.perf_counter() - started)

    factors = random.choice([1, 1 + arguments.change, 1 - arguments.change], count, p=[0.9, 0.05, 0.05])
    tonight = {case.id: each for case, each in zip(cases, true_us * factors, strict=True)}
    context = ReviewContext(
        HistorySettings(), Limits(0.25, 0.5, None, 0), (1,), {"device": 0}, histories, Curves(lambda: cases)
    )
    attempts: dict[str, list[Attempt]] = defaultdict(list)
    outcomes: Counter[tuple[float, str]] = Counter()
    for start in range(0, count, SHARD):
        shard = [PlannedCase(case) for case in cases[start : start + SHARD]]
        while wanted := (review := Review(shard, attempts, context)).wanted():
            for case_id in (planned.case.id for planned in wanted):
                samples = [[tonight[case_id] * random.lognormal(0, arguments.noise)]]
                attempts[case_id].append(
                    Attempt(case_id, "ok", rank_samples_us=samples, timing="event", place="device")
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
    repeats = sum(len(attempts[case.id]) - 1 for case, factor in zip(cases, factors, strict=True) if factor == 1)
    print(f"further measurements of unchanged cases: {repeats / unchanged:.1%}")
    print(f"reading history: {reading[0]:.1f} s without an index, {reading[-1]:.1f} s on the next night")


if __name__ == "__main__":
    main()
