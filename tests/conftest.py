"""Options and fixtures for the whole suite.

Being in tests/, this file also puts that directory on sys.path, so any test can import `support`.
"""

import ctypes
import functools
import gc
import os
import runpy
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

# JAX would take three quarters of the card from torch, CuPy and the subprocesses.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # to shard over
# The workers already fill the cores, where NumPy's and torch's own threads would only spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@functools.cache
def has_gpu():
    """Asks the driver itself, so that a fault in the library cannot skip its own tests."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail GPU tests instead of skipping them"
    )
    parser.addoption(
        "--as-card",
        choices=("turing", "ampere", "ada"),
        help="run the GPU tests with that card's routes and kernels",
    )


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::cublaslt_py.NoGpuWarning")
    if card := config.getoption("--as-card"):
        cards = Path(__file__).parents[1] / "benchmarks" / "harness" / "cards.py"
        runpy.run_path(str(cards))["pretend"](card)


def pytest_collection_finish():
    # Or each full collection would walk the million objects that the frameworks' imports made.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but there is no NVIDIA GPU", pytrace=False)
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("full_card") and hasattr(item.config, "workerinput"):
        pytest.skip("it would starve the other workers; run pytest -m full_card")


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    from support.backends import Gpu, Host, Simulated

    return {"simulated": Simulated, "gpu": Gpu, "host": Host}[request.param]()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def inputs():
    from support.inputs import Inputs

    return Inputs()


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def jax_device(jax, device):
    """Where JAX puts new arrays, and so where jitted functions run."""
    chosen = jax.devices(device)[0]
    with jax.default_device(chosen):
        yield chosen
