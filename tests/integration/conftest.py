"""Fixtures for the tests of the PyTorch layer."""

import pytest


@pytest.fixture
def seeded_inference(torch):
    with torch.no_grad():  # the torch fixture has set the seed
        yield


@pytest.fixture
def fresh_compiler(torch):
    torch.compiler.reset()


@pytest.fixture
def quick_inductor(torch):
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    # Probing the CPU's vector units and starting compile workers would take most of the time.
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    # A graph from the disk would hide a change to how the operators are traced.
    uncached = autograd_config.patch(enable_autograd_cache=False)
    with config.patch(quick | {"fx_graph_cache": False}), uncached:
        yield
