"""cuBLASLt, which takes any problem, between steps that pack and finish."""

from ..provider import Provider
from .route import Route
from .table import CublasTable

PROVIDER = Provider("cublaslt", lambda *x: Route(*x, cautious=False).add_steps(), CublasTable)
# Where that gets no algorithm: an aligned product and nothing else. Which it is would depend on M.
CAUTIOUS_PROVIDER = PROVIDER._replace(
    can_run=lambda problem, _: not problem.batch_invariant,
    add_steps=lambda *x: Route(*x, cautious=True).add_steps(),
)
