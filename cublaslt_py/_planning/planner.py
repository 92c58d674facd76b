"""Chooses the steps for a problem. Pure: it needs a card's description, not the card."""

from dataclasses import replace

from .._runtime import Card
from . import decoding
from .problem import Problem
from .route import Route, terms_of
from .steps import Finish, Pack, Recipe


def plan_steps(
    problem: Problem, card: Card, decode: bool | None = None, cautious: bool = False
) -> Recipe:
    """`decode` overrides the rule for the decode kernel, where that kernel can run at all.

    A `cautious` recipe asks the least of cuBLASLt: an aligned product and nothing else.
    """
    recipe = Recipe()
    if problem.out.size == 0:
        return recipe
    problem = problem.simplified()
    out = problem.out
    if problem.aliased:
        problem = replace(problem, out=recipe.temporary(out.dtype, out.shape))

    step = None if decode is False else decoding.decode_step(problem, card)
    if problem.k == 0:
        terms = terms_of(replace(problem, scale_a=None, scale_b=None))
        recipe.steps.append(Finish("K is 0, so the product is 0", 0.0, problem.out, terms))
    elif step and (decode or decoding.is_faster(problem, card)):
        recipe.steps.append(step)
    else:
        Route(problem, card, recipe, cautious).add_steps()

    if problem.aliased:
        recipe.steps.append(Pack("out overlaps an input, so it is written last", problem.out, out))
    return recipe
