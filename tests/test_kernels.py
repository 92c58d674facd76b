"""Compiling the kernels with NVRTC, which needs no GPU, and their cache on disk."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.backends import CARDS, Simulated
from support.inputs import Inputs

import cublaslt_py as lt
from cublaslt_py import _runtime
from cublaslt_py._kernels import compiler

PASSES = ["pack", "finish", "quantize", "column_scales"]
NAMES = [*PASSES, "decode", "tile"]
ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "cublaslt_py"


@pytest.fixture(scope="module")
def kernels():
    """One specialisation of each. The simulated backend compiles every one that a test plans."""
    backend, inputs, launches = Simulated(), Inputs(), []
    weight, scale = inputs.values((64, 256), "fp4"), inputs.scales((64, 16), "e4m3")
    x = inputs.values((4, 256))
    for provider in ("decode", "tile", "cublaslt"):
        backend.check(x, weight.T, provider, scale_b=scale.T, epilogue="swiglu", out_dtype="e4m3")
        launches += backend.launches
    backend.quantize(inputs.values((300, 256)), "e5m2", block=(16, 1))
    launches.append(backend.launches[0])
    backend.quantize(x, "e5m2", block=(1, 128))
    return {launch.path.stem: launch.kernel for launch in (*launches, *backend.launches)}


@pytest.mark.parametrize(
    ("name", "capability"),
    [("tile", (9, 0)), *itertools.product(NAMES[:-1], [(8, 0), (9, 0), (10, 0)])],
    ids=str,
)
def test_kernels_compile(kernels, name, capability):
    image = compiler.cubin(kernels[name], capability)
    assert image.startswith(ELF)
    assert f".text.{name}".encode() in image


@pytest.mark.parametrize("capability", [(6, 0), (7, 0), (7, 5)], ids=str)
@pytest.mark.parametrize("name", PASSES)
def test_the_passes_compile_for_older_cards(kernels, name, capability):
    if capability < (7, 5) and compiler._nvrtc("nvrtcVersion") >= [13, 0]:
        pytest.skip("NVRTC 13 starts at 7.5")
    kernel = kernels[name]
    outs = ("float16", "bfloat16", "float8_e4m3fn") if name in ("pack", "finish") else (None,)
    for out in outs:
        parameters = dict(kernel.parameters) | ({"Out": out} if out else {})
        variant = kernel._replace(parameters=tuple(parameters.items()))
        assert f".text.{name}".encode() in compiler._compile(variant, capability)[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mistake", ["two swapped", "one left out", "the last left out"])
def test_arguments_that_are_not_the_kernels_do_not_compile(kernels, name, mistake):
    first, second, *rest = kernels[name].members
    members, message = {
        "two swapped": ((second, first, *rest), f"Python passes {second} as word 0"),
        "one left out": ((first, *rest), f"Python passes {rest[0]} as word 1"),
        "the last left out": (
            (first, second, *rest[:-1]),
            f"Python passes only {len(rest) + 1} words",
        ),
    }[mistake]
    with pytest.raises(lt.NotSupportedError, match=re.escape(message)):
        compiler.cubin(kernels[name]._replace(members=members), (9, 0))


def test_settings_that_a_kernel_cannot_take_do_not_compile(kernels):
    parameters = dict(kernels["decode"].parameters) | {"TILES": 4, "TOKEN_TILES": 4, "WARPS": 16}
    with pytest.raises(lt.NotSupportedError, match="fit in shared memory"):
        compiler.cubin(kernels["decode"]._replace(parameters=tuple(parameters.items())), (9, 0))


@pytest.mark.parametrize("name", NAMES)
def test_each_file_opens_with_the_names_that_it_is_given(kernels, name):
    kernel = kernels[name]
    files, paths = compiler._sources(kernel.path.parent), [kernel.path.name]
    paths += re.findall(r'#include "(.*)"', kernel.prelude)
    for path in paths:
        paths += re.findall(r'#include "(.*)"', files[path.encode()].decode())
    openings, code = zip(*(files[x.encode()].decode().split("\n#", 1) for x in paths), strict=True)
    used = {x for x, _ in kernel.parameters} & set(re.findall(r"\w+", "".join(code)))
    unexplained = {x.removesuffix("Runs") for x in used} - set(re.findall(r"\w+", str(openings)))
    assert len(used) > 5
    assert unexplained == set()


@pytest.mark.parametrize("a_is_column_major", [False, True])
def test_a_new_m_needs_no_other_kernel(a_is_column_major):
    backend, inputs, needed = Simulated(), Inputs(), set()
    b = inputs.values((48, 64), "e5m2").T
    for m in (129, 130, 132, 200, 256):
        a = inputs.values((m, 64), "e5m2")
        a = np.asfortranarray(a) if a_is_column_major else a
        backend.check(a, b, "cublaslt", epilogue="silu")
        assert backend.kinds == ["pack", "pack", "gemm", "finish"]
        needed.add(tuple(launch.kernel for launch in backend.launches))
    assert len(needed) == 1


@pytest.mark.parametrize("block", [(None, None), (None, 1), (None, 128)], ids=str)
def test_quantize_needs_few_kernels_for_many_numbers_of_rows(block):
    backend, needed = Simulated(), set()
    for rows in (300, 301, 777, 1024, 4100, 4103, 5000):
        backend.quantize(np.ones((rows, 256), "e"), "int8", block=block)
        needed |= {launch.kernel for launch in backend.launches}
    assert len(needed) <= 4


def test_threads_that_need_one_kernel_compile_it_once(kernels, cache, monkeypatch):
    compiled, compile_it, together = [], compiler._compile, threading.Barrier(32)
    monkeypatch.setattr(compiler, "_compile", lambda *x: compiled.append(x) or compile_it(*x))
    monkeypatch.setattr(compiler, "_loaded", {})
    monkeypatch.setattr(_runtime, "card", lambda _: CARDS["hopper"])
    monkeypatch.setattr(_runtime, "driver_call", lambda *_: 7)

    def need(index):
        together.wait()
        return compiler.function(kernels["quantize"], index % 2, 0)

    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(need, range(32))) == {7}
    assert len(compiled) == 1


@pytest.mark.parametrize("damage", ["empty", "truncated", "one bit"])
def test_a_damaged_cache_costs_one_compile(kernels, cache, monkeypatch, damage):
    image = compiler.cubin(kernels["quantize"], (9, 0))
    (path,) = cache.iterdir()
    stored = path.read_bytes()
    flipped = stored[:-1] + bytes([stored[-1] ^ 1])
    path.write_bytes({"empty": b"", "truncated": stored[:500], "one bit": flipped}[damage])
    assert compiler.cubin(kernels["quantize"], (9, 0)) == image

    monkeypatch.setattr(compiler, "_compile", lambda *_: pytest.fail("compiled again"))
    assert compiler.cubin(kernels["quantize"], (9, 0)) == image


def test_an_unwritable_cache_costs_only_the_compile(kernels, cache):
    cache.write_text("a file where the folder should be, which stops root too")
    assert compiler.cubin(kernels["quantize"], (9, 0)).startswith(ELF)
