"""Drives the refining sampler over a recorded GEMM surface, and sets it against measuring every power of two.

python benchmarks/sampling.py SURFACE.parquet --points OUT.csv

The surface has the columns gemm_dtype, m, n, k and latency, in ms. Each (n, k) is a curve along m. The sampler is told
the sizes that exist, and a latency only once it has asked for it. OUT.csv lists every m, n, k that it asked for on the
whole surface. The error is that of linear interpolation along m, averaged over all shapes.

A measurement costs 10 ms and ten calls. Workers stay alive between rounds, so either side pays 3 s for one start, and
0.05 s for each of its rounds. The grid has one round. The sampler's own processor time is printed, and is not charged.

Most sweeps have far fewer curves than a surface. So the same is done for 30 seeded draws of six curves, and the median
of their ratios is reported.
"""

import argparse
import sys
import time
from dataclasses import dataclass

import numpy as np
import pandas as pd

from opledger.tasks.planning.refiner import Refiner

# What a measurement costs: this many seconds to build and check the case, and this many calls.
SETUP_S = 0.01
CALLS = 10
# Seconds to start the workers.
START_S = 3.0
# Seconds to hand them a round and collect its results.
ROUND_S = 0.05
# The curves in a small sweep, and how many such sweeps are drawn.
SMALL_SWEEP = 6
DRAWS = 30


@dataclass(frozen=True)
class Choice:
    """The points of a surface that were measured, in so many rounds. The surface has a column for each m."""

    surface: pd.DataFrame
    measured: np.ndarray
    rounds: int

    @property
    def points_s(self) -> float:
        return float((SETUP_S + CALLS * self.surface.to_numpy() / 1000)[self.measured].sum())

    @property
    def cost_s(self) -> float:
        return START_S + self.rounds * ROUND_S + self.points_s

    @property
    def error(self) -> float:
        m, latency = self.surface.columns.to_numpy(float), self.surface.to_numpy()
        lines = [np.interp(m, m[at], curve[at]) for curve, at in zip(latency, self.measured, strict=True)]
        return np.abs(lines / latency - 1).mean()

    def __str__(self) -> str:
        return f"{self.measured.sum()} points, rounds {self.rounds}, {self.cost_s:.1f} s, mean error {self.error:.2%}"


def powers_of_two(surface: pd.DataFrame) -> Choice:
    return Choice(surface, np.tile([m & (m - 1) == 0 for m in surface.columns], (len(surface), 1)), 1)


def refined(surface: pd.DataFrame) -> Choice:
    m = surface.columns.to_numpy(float)
    refiner = Refiner(m, surface.index.to_frame().to_numpy(float), grid=m[powers_of_two(surface).measured[0]])
    paid_us, rounds = np.full(surface.shape, np.nan), 0
    while (wanted := refiner.wanted(paid_us, barred=np.zeros(surface.shape, bool))).any():
        paid_us[wanted] = 1000 * surface.to_numpy()[wanted]
        rounds += 1
    return Choice(surface, ~np.isnan(paid_us), rounds)


def ratios(choice: Choice) -> tuple[float, float, float]:
    """The choice's error, its whole cost and the cost of its points alone, each divided by the grid's."""
    grid = powers_of_two(choice.surface)
    error = choice.error / grid.error if grid.error else np.nan
    return error, choice.cost_s / grid.cost_s, choice.points_s / grid.points_s


def small_sweeps(surface: pd.DataFrame) -> list[Choice]:
    draws = (np.random.default_rng(seed).choice(len(surface), SMALL_SWEEP, replace=False) for seed in range(DRAWS))
    return [refined(surface.iloc[np.sort(curves)]) for curves in draws]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("surface")
    parser.add_argument("--points", metavar="OUT.csv")
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()
    table = pd.read_parquet(arguments.surface)
    table = table[table.gemm_dtype == arguments.dtype]
    surface = table.pivot_table(index=["n", "k"], columns="m", values="latency").dropna()
    if surface.empty:
        sys.exit(f"{arguments.surface} has no whole curve in {arguments.dtype}")

    started = time.process_time()
    choice = refined(surface)
    choosing_s = time.process_time() - started
    if arguments.points:
        points = [(surface.columns[at], *surface.index[curve]) for curve, at in np.argwhere(choice.measured)]
        pd.DataFrame(points, columns=["m", "n", "k"]).to_csv(arguments.points, index=False)

    print(f"powers of two: {powers_of_two(surface)}")
    print(f"refined: {choice}; choosing took {choosing_s:.1f} s")
    error, cost, points_cost = ratios(choice)
    print(f"against the grid: {error:.3f} of the error at {cost:.3f} of the cost ({points_cost:.3f} for the points)")
    if len(surface) > SMALL_SWEEP:
        sweeps = small_sweeps(surface)
        errors, costs, _ = np.transpose([ratios(sweep) for sweep in sweeps])
        print(
            f"{SMALL_SWEEP} curves, median of {DRAWS} draws: {np.median(errors):.3f} of the error at "
            f"{np.median(costs):.3f} of the cost (at most {costs.max():.3f}), "
            f"in {np.median([sweep.rounds for sweep in sweeps]):g} rounds"
        )


if __name__ == "__main__":
    main()
