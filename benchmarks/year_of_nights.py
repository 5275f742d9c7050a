"""Times publishing a store of 365 nightly runs of 20,000 cases against one of 30.

python benchmarks/year_of_nights.py

Every night measures the same cases again, with made-up times and 20 raw samples each, and records them in parts of
16,000, the shard of a host with 16 devices. The ledger takes about 1 GB of the temporary directory. Publishing is
timed in a fresh process, as in publishing.py, in two states:

  nightly   the store was published the night before, so its index covers all but the last run (best of three)
  no index  STORE/index is absent, as on a new machine, so every part is read
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from synthetic_ledger import STACK, Timing, cases, record_night, timed_publication

from opledger.storage import snapshots
from opledger.storage.latest import latest
from opledger.storage.location import store_at
from opledger.storage.store import Store


def publish_from(store: Store, index: Path | None) -> Timing:
    for directory in (store.snapshots, store.root / "index"):
        shutil.rmtree(directory, ignore_errors=True)
    store.database.unlink(missing_ok=True)
    if index:
        shutil.copytree(index, store.root / "index")
    return timed_publication(store.root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--part-rows", type=int, default=16_000)
    arguments = parser.parse_args()
    table, results = cases(arguments.cases), []
    with tempfile.TemporaryDirectory() as scratch:
        store = store_at(Path(scratch, "store"))
        for night in range(1, arguments.nights + 1):
            timed = night in (30, arguments.nights)
            if timed:
                latest(store, STACK)
                index = shutil.copytree(store.root / "index", Path(scratch, f"index-{night}"))
            record_night(store, night, table, arguments.part_rows)
            if timed:
                nightly, snapshot = min(publish_from(store, index) for _ in range(3)), snapshots.current(store)
                cold = publish_from(store, None)
                assert (cold.rows, snapshots.current(store)) == (arguments.cases, snapshot)
                print(f"{night:3} nights, nightly:  {nightly}\n{night:3} nights, no index: {cold}")
                results.append((nightly, cold))
    for state, month, year in zip(("nightly", "no index"), results[0], results[-1], strict=True):
        print(f"{state}: {arguments.nights} nights take {year.seconds / month.seconds:.2f} times as long as 30")


if __name__ == "__main__":
    main()
