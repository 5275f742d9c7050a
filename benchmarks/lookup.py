"""Times exact lookups through the Python API against filtering the same table with pandas.

python benchmarks/lookup.py [--rows 100000]

The table holds matrix products with made-up times. Both sides answer randomly chosen rows, and must agree. The API is
never asked for a row twice, and gets the text that a user would write. pandas gets its best case: the table in memory,
one comparison of one column with the cell's own text, and one column taken. Loading is timed apart. Each figure is the
median of alternating rounds.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from opledger import Database

ROUNDS = 9
Shape = tuple[int, int, int]


def write_database(directory: Path, shapes: Sequence[Shape]) -> None:
    (directory / "op_mapping.yaml").write_text("operator_mappings:\n  aten.mm.default: {kernel_type: MatMulV2}\n")
    columns = {
        "Input Shapes": [f"{m},{k};{n},{k}" for m, n, k in shapes],
        "Input Data Types": "DT_BF16;DT_BF16",
        "Input Formats": "ND;ND",
        "Output Shapes": [f"{m},{n}" for m, n, _ in shapes],
        "Output Data Types": "DT_BF16",
        "Output Formats": "ND",
        "Average Duration(us)": [round(3 + m * n * k / 2e8, 6) for m, n, k in shapes],
        "Spread": 0.02,
        "Source": "microbench",
        "Run ID": "20260101T000000000-000000",
    }
    pd.DataFrame(columns).to_csv(directory / "MatMulV2.csv", index=False)


def timed(lookup: Callable[[str], float], questions: Sequence[str]) -> tuple[float, list[float]]:
    """Microseconds for each question, and the answers."""
    start = time.perf_counter()
    answers = [lookup(question) for question in questions]
    return (time.perf_counter() - start) * 1e6 / len(questions), answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    shapes = [(2 + 2 * (row % 100), 256 * (1 + row // 100 % 32), 256 * (1 + row // 3200)) for row in range(rows)]
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        write_database(directory, shapes)
        random.Random(0).shuffle(shapes)
        questions = [f"bf16[{m},{k}]; bf16[{n},{k}]" for m, n, k in shapes]
        start = time.perf_counter()
        frame = pd.read_csv(directory / "MatMulV2.csv")
        read = time.perf_counter()
        database = Database(directory)
        database.kernel("MatMulV2", questions[-1])
        opened = time.perf_counter()

    def ours(inputs: str) -> float:
        return database.kernel("MatMulV2", inputs).latency_us

    def filtered(cell: str) -> float:
        return float(frame.loc[frame["Input Shapes"] == cell, "Average Duration(us)"].iloc[0])

    batch, rounds = (rows - 1) // ROUNDS, []
    for first in range(0, ROUNDS * batch, batch):
        ours_us, answers = timed(ours, questions[first : first + batch])
        pandas_us, expected = timed(filtered, [f"{m},{k};{n},{k}" for m, n, k in shapes[first : first + batch][:100]])
        assert answers[:100] == expected
        rounds.append((ours_us, pandas_us))
    ours_us, pandas_us = map(statistics.median, zip(*rounds, strict=True))
    between = [f"bf16[{m + 1},{k}]; bf16[{n},{k}]" for m, n, k in shapes if m < 100][:200]
    timed(ours, between[:1])
    print(f"{rows:,} rows, pandas {pd.__version__}")
    print(f"loading: opledger {opened - read:.2f} s, pandas {read - start:.2f} s")
    print(f"exact lookup: opledger {ours_us:.2f} us, pandas {pandas_us:.0f} us, {pandas_us / ours_us:.0f} times faster")
    print(f"interpolated lookup: {timed(ours, between)[0]:.0f} us")


if __name__ == "__main__":
    main()
