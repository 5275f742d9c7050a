"""Drives the refining sampler over a recorded GEMM surface, and sets it against measuring every power of two.

python benchmarks/sampling.py SURFACE.parquet --points OUT.csv

The surface has the columns gemm_dtype, m, n, k and latency, in ms. Each (n, k) is a curve along m. The sampler is told
the sizes that exist, and a latency only once it has asked for it. OUT.csv lists every m, n, k that it asked for. The
error is that of linear interpolation along m, averaged over all shapes. A measurement costs 10 ms and ten calls.
"""

import argparse
import sys

import numpy as np
import pandas as pd

from opledger.tasks.planning.refiner import Refiner


def cost_and_error(surface: pd.DataFrame, measured: np.ndarray) -> tuple[float, float]:
    m, latency = surface.columns.to_numpy(float), surface.to_numpy()
    lines = [np.interp(m, m[chosen], curve[chosen]) for curve, chosen in zip(latency, measured, strict=True)]
    return (10 + 10 * latency)[measured].sum() / 1000, np.abs(lines / latency - 1).mean()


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

    refiner = Refiner(surface.columns.to_numpy(float), surface.index.to_frame().to_numpy(float))
    paid_us, rounds = np.full(surface.shape, np.nan), 0
    while (wanted := refiner.wanted(paid_us, barred=np.zeros(surface.shape, bool))).any():
        paid_us[wanted] = 1000 * surface.to_numpy()[wanted]
        rounds += 1
    measured = ~np.isnan(paid_us)
    if arguments.points:
        points = [(surface.columns[at], *surface.index[curve]) for curve, at in np.argwhere(measured)]
        pd.DataFrame(points, columns=["m", "n", "k"]).to_csv(arguments.points, index=False)

    grid = np.tile([m & (m - 1) == 0 for m in surface.columns], (len(surface), 1))
    (cost, error), (grid_cost, grid_error) = cost_and_error(surface, measured), cost_and_error(surface, grid)
    print(f"powers of two: {grid.sum()} points, {grid_cost:.1f} s, mean error {grid_error:.2%}")
    print(f"refined: {measured.sum()} points in {rounds} rounds, {cost:.1f} s, mean error {error:.2%}")
    print(f"against the grid: {error / grid_error:.3f} of the error at {cost / grid_cost:.3f} of the cost")


if __name__ == "__main__":
    main()
