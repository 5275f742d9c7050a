"""Times publishing 100,000 rows, and ten times that, against pandas writing the same CSVs.

python benchmarks/publishing.py

The ledger holds distinct cases of eight kernels, with made-up times. Publishing is timed in a fresh process, from
opening the store to the switch of the link: reading Parquet, choosing and ordering rows, the mapping, the CSVs,
checksums and fsync. Imports are left out of the time and are in the memory. pandas is given the published tables
already in memory, and only `to_csv` is timed. Each figure is the best of the repeats.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import pandas as pd
from synthetic_ledger import Timing, cases, record_night, timed_publication

from opledger.storage.location import store_at


def compare(rows: int, repeats: int) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        store = store_at(Path(scratch, "store"))
        record_night(store, 0, cases(rows), part_rows=16_000)
        ours, theirs = [], []
        for _ in range(repeats):
            shutil.rmtree(store.snapshots, ignore_errors=True)
            store.database.unlink(missing_ok=True)
            ours.append(timed_publication(store.root))
            frames = [pd.read_csv(path) for path in store.database.glob("*/*/*/*.csv")]
            assert sum(map(len, frames)) == ours[-1].rows == rows
            started = time.perf_counter()
            for number, frame in enumerate(frames):
                frame.to_csv(Path(scratch, f"{number}.csv"), index=False)
            theirs.append(time.perf_counter() - started)
    best = min(ours)
    print(f"{rows:>9,} rows: {best}; pandas {min(theirs):.2f} s; {best.seconds / min(theirs):.2f} times pandas")
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3, help="at the smaller size; the larger runs once")
    arguments = parser.parse_args()
    small, large = compare(arguments.rows, arguments.repeats), compare(10 * arguments.rows, 1)
    time_ratio, memory_ratio = large.seconds / small.seconds, large.peak_mib / small.peak_mib
    print(f"ten times the rows: {time_ratio:.1f} times the time, {memory_ratio:.1f} times the memory")


if __name__ == "__main__":
    main()
