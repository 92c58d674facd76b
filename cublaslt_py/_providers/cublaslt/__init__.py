"""cuBLASLt, which takes any problem, between steps that pack and finish."""

from ..._model.card import Card
from ..._model.dtypes import FP8, INT8
from ..._model.problem import Problem
from ..._model.steps import Recipe
from ..provider import Provider
from . import fp8
from .route import Route
from .table import CublasTable


def _is_at_its_best(problem: Problem, card: Card) -> bool:
    """On large products of types that it multiplies as they are. Measured on Hopper."""
    m, n, k, a = problem.typical_m, problem.n, problem.k, problem.a
    if a.dtype.bits != problem.b.dtype.bits or a.dtype is INT8:
        return False
    if problem.batch_invariant:  # the choice must not depend on M
        return a.dtype not in FP8 and not any(problem.block_scales)
    route = Route(problem, card, Recipe())
    if route.dequantized:
        return False
    narrow = n <= 64 * card.multiprocessors
    if a.dtype in FP8:
        per_tensor = fp8.per_tensor(problem)
        if not (per_tensor and route.fuses_everything()):
            by_row = not route.native_blocks and not per_tensor
            most_rows = (384 if narrow else 192) if by_row else (192 if narrow else 64)
            return m > most_rows and problem.batches * m * n * k > (14e9 if by_row else 8e9)
        few_rows = m <= 64
    elif route.fuses_everything():
        few_rows = m <= 32 or (m <= 128 and m * n <= 64 * max(k, 4096))
    else:
        return False
    # A small result leaves the card idle unless K is split, which it does at a higher cost.
    small = (few_rows and narrow) or (m <= 256 and n <= 2304)
    return not (small and not a.batch and a.has_aligned_rows)


_NEEDS = "one weight matrix for all the rows of a batch, and an algorithm for their types"
PROVIDER = Provider("cublaslt", lambda *x: Route(*x).add_steps(), CublasTable, needs=_NEEDS)
AT_ITS_BEST = PROVIDER._replace(should_run=_is_at_its_best)
# Where that gets no sound algorithm: the bare product, and then an aligned one.
UNFUSED = PROVIDER._replace(add_steps=lambda *x: Route(*x, fuses=False).add_steps())
CAUTIOUS = PROVIDER._replace(add_steps=lambda *x: Route(*x, fuses=False, aligns=True).add_steps())
