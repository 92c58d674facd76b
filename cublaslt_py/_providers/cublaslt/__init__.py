"""cuBLASLt, which takes any problem, between steps that pack and finish."""

from functools import partial

from ..provider import Provider
from .route import add_steps
from .table import CublasTable

PROVIDER = Provider("cublaslt", add_steps, CublasTable)
# Where that gets no algorithm: an aligned product and nothing else. Which it is would depend on M.
CAUTIOUS_PROVIDER = PROVIDER._replace(
    can_run=lambda problem, _: not problem.batch_invariant,
    add_steps=partial(add_steps, cautious=True),
)
