"""Shapes, strides, offsets, types, scales and epilogues, drawn together."""

import pytest
from hypothesis import Phase, given, settings
from support.backends import CARDS, Gpu, Host, Simulated
from support.strategies import calls

from cublaslt_py._runtime import has_gpu

# On a GPU each new combination of types costs a compile, which shrinking would repeat for minutes.
few = settings(max_examples=30, phases=[Phase.generate])


@pytest.mark.parametrize("card", CARDS)
@settings(max_examples=300)
@given(call=calls())
def test_simulated(card, call):
    Simulated(card).check(**call)


@pytest.mark.parametrize(
    "planning", [{"last_resort": True}, {"provider": "decode"}, {"provider": "tile"}], ids=str
)
@settings(max_examples=200)
@given(call=calls())
def test_simulated_fallback_and_pinned_routes(planning, call):
    Simulated(**planning).check(**call)


@pytest.mark.gpu
@few
@given(call=calls())
def test_on_the_gpu(call):
    Gpu().check(**call)


@settings(few, max_examples=5 if has_gpu() else 300)
@given(call=calls())
def test_host_arrays(call):
    Host().check(**call)
