"""Which other row counts a result serves."""

from .._model.algo import Algo, sides
from .._model.experts import ExpertProblem
from .._model.problem import Problem
from .._model.strided import ceil_div, round_up
from .._model.windows import ConvProblem
from .results import Finding
from .routing import expected_tiles


def bucket(m: int) -> int:
    """The largest M that is tuned together with `m`: 1, 2, 4, 8, 16, 24, ... 64, 80, 96, ..."""
    octave = 1 << (m - 1).bit_length()
    return round_up(m, max(octave // 8, min(octave, 8)))


def serves(finding: Finding, problem: Problem, default: Algo) -> bool:
    """Whether the winner at `finding.m` rows can be expected to beat `default` on `problem`."""

    def runs_the_same_grid(algo: Algo) -> bool:
        """A kernel that does takes as long as it did when it was timed."""
        tile = sides(algo.tile) or (1, 1)
        # For a column-major result, M may lie along either side of the tile. A convolution's
        # product is in rows, whatever the order of its result.
        in_columns = problem.out.strides[-1] > 1 and not isinstance(problem, ConvProblem)
        heights = tile if in_columns else tile[1:]
        return all(ceil_div(problem.m, size) == ceil_div(finding.m, size) for size in heights)

    if problem.batch_invariant and finding.algo.provider != default.provider:
        return False  # other row counts would sum in another way
    if isinstance(problem, ExpertProblem):
        return _serves_experts(finding, problem, default)
    if not runs_the_same_grid(finding.algo):
        return False
    if default == finding.default and runs_the_same_grid(default):
        return True
    # A default that was not timed must lose even if its time shrinks in step with the rows.
    return problem.m * finding.gain >= finding.m


def _serves_experts(finding: Finding, problem: ExpertProblem, default: Algo) -> bool:
    """The grid changes with every routing, so a time is taken to follow its average size."""

    def growth(algo: Algo) -> float:
        _, height = sides(algo.tile) or (1, 1)
        now, then = (expected_tiles(problem, m, height) for m in (problem.m, finding.m))
        return now / then

    if default == finding.default:
        return growth(finding.algo) <= finding.gain * growth(default)
    # As above, a default that was not timed gets the benefit of every doubt.
    return max(growth(finding.algo), 1) <= finding.gain * min(problem.m / finding.m, 1)
