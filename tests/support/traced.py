"""Calls written with NumPy's arrays, as JAX runs them, and what each must give."""

import numpy as np

import cublaslt_py as lt
from support.conv import expect_conv
from support.experts import expect_experts
from support.reference import expect

EXPECTED = {
    lt.matmul: lambda call: expect(**call),
    lt.conv: expect_conv,
    lt.grouped_linear: expect_experts,
    lt.routed_linear: expect_experts,
}


def made(inputs, call):
    """Each (shape, dtype) becomes values. An index's (shape, end) gives some from -1 to its end."""

    def value(name, given):
        if not (isinstance(given, tuple) and isinstance(given[0], tuple)):
            return given
        if name in ("experts", "offsets"):
            return inputs.generator.integers(-1, given[1], given[0], np.int32)
        return (inputs.scales if "scale" in name else inputs.values)(*given)

    return {name: value(name, given) for name, given in call.items()}


def split(function, call):
    """The function of the call's arrays alone, and those arrays."""
    arrays = {name: x for name, x in call.items() if isinstance(x, np.ndarray)}
    return lambda given: function(**call | given), arrays


def primitives(jaxpr):
    """The names of those at its top level."""
    return [equation.primitive.name for equation in jaxpr.eqns]
