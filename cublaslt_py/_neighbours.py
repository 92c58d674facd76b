"""A new batch size takes its launch from a neighbour's, which is far quicker than planning it."""

import functools
from collections.abc import Hashable
from typing import Any

from ._model.problem import Problem
from ._model.rows import MOST_TYPICAL_ROWS, typical_rows
from ._model.steps import ProviderStep
from ._operations import Operation
from ._plan import Plan, build


def default_plan(operation: Operation, problem: Any) -> Plan:
    """`build`'s plan, to launch and not to show: its step may be the neighbour's."""
    product = problem.simplified() if type(problem) is Problem else None
    if not product or not (family := _all_but_rows(product)):
        return build(operation, problem)
    plans, group = _plans_of(operation, family), typical_rows(product.m)
    if (kept := plans.get(group)) and (launch := kept._launches[0].with_rows(product.m)):
        return Plan(operation, problem, kept.steps, 0, kept.algo, [launch])
    made = build(operation, problem)
    is_one_product = len(made.steps) == 1 and isinstance(made.steps[0], ProviderStep)
    if is_one_product and made._launches[0].with_rows(product.m):
        plans[group] = plans.setdefault(made.algo, made)  # one serves all groups with its algorithm
    return made


@functools.lru_cache(128)
def _plans_of(operation: Operation, family: Hashable) -> dict[Hashable, Plan]:
    return {}


def _all_but_rows(product: Problem) -> Hashable:
    """None unless M only counts rows. Otherwise a stride, or a kernel, may depend on it."""
    fields, scale = vars(product).copy(), product.scale_a
    fields["result_shape"], fields["scale_a"] = None, scale and scale.block
    by_rows = *map(fields.pop, ("a", "out", "addend")), scale and scale.values
    in_columns = any(x and x.strides[-1] > 1 for x in by_rows)
    if in_columns or product.a.batch or not 16 < product.m <= MOST_TYPICAL_ROWS:
        return None
    layouts = [x and (x.dtype, x.columns, x.strides, x.alignment) for x in by_rows]
    return *fields.values(), *layouts
