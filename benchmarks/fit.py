"""Fits the costs in the tile kernel's model to recorded times. It needs SciPy, and no GPU."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from cublaslt_py import Algo
from cublaslt_py._providers.tile import estimate
from cublaslt_py._providers.tile.estimate import Costs
from harness.cells import RECORDED, read_record

CYCLES_PER_MICROSECOND = 1755
NOISE = 0.04  # in a time's logarithm
REGRET = 4  # the weight of the time that a choice loses, beside the error of one estimate
ANCHOR = 0.04  # how hard a cost is held to its present value, so that one with no evidence stays


class Sample:
    """One cell's recorded settings, as positions in its table, and their times."""

    def __init__(self, table: Any, times: dict[Algo, float]) -> None:
        self.table = table
        positions = {algo: i for i, algo in enumerate(table.settings)}
        timed = [algo for algo in times if algo in positions]
        self.positions = [positions[algo] for algo in timed]
        self.times = np.array([times[algo] for algo in timed])

    def predicted(self, costs: Costs) -> np.ndarray:
        cycles = estimate.cycles(self.table.form, self.table.sizes, costs)
        return cycles[self.positions] / CYCLES_PER_MICROSECOND

    def errors(self, costs: Costs) -> np.ndarray:
        """What counts is the order of the fastest, so an error common to all is mostly forgiven."""
        predicted = self.predicted(costs)
        errors = np.log(predicted / self.times)
        weights = (self.times.min() / self.times) ** 5
        errors = (errors - np.average(errors, weights=weights) * 0.85) * np.sqrt(weights)
        chances = (predicted.min() / predicted) ** 60  # a choice that is smooth in the costs
        regret = np.average(self.times, weights=chances) / self.times.min() - 1
        return np.append(errors, REGRET * regret)

    def regret(self, costs: Costs) -> float:
        return self.times[self.predicted(costs).argmin()] / self.times.min() - 1


def fitted(samples: list[Sample]) -> Costs:
    def residuals(changes: np.ndarray) -> np.ndarray:
        costs = Costs(*np.exp(changes) * Costs())
        return np.concatenate([ANCHOR * changes, *(sample.errors(costs) for sample in samples)])

    start = np.zeros(len(Costs()))
    changes = least_squares(residuals, start, loss="soft_l1", f_scale=NOISE, ftol=1e-4).x
    return Costs(*(float(f"{cost:.3g}") for cost in np.exp(changes) * Costs()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", type=Path, default=[RECORDED], metavar="FILE.gz")
    records = (line for path in parser.parse_args().records for line in read_record(path))
    samples = [Sample(cell.table("tile"), times) for cell, times in records]
    samples = [sample for sample in samples if sample.positions]
    costs = fitted(samples)
    for label, candidate in (("present", Costs()), ("fitted", costs)):
        regrets = [sample.regret(candidate) for sample in samples]
        print(
            f"The {label} costs lose {np.mean(regrets):.1%} on average, {max(regrets):.1%} at most."
        )
    print(costs)


if __name__ == "__main__":
    main()
