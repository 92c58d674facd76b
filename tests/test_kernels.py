"""Compiling the kernels with NVRTC, which needs no GPU, and their cache on disk."""

import numpy as np
import pytest
from support.backends import Simulated
from support.inputs import Inputs

import cublaslt_py as lt
from cublaslt_py._kernels import compiler, launches

ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "cublaslt_py"


@pytest.fixture(scope="module")
def kernels():
    """One specialisation of each, taken from real plans."""
    backend, inputs, found = Simulated(), Inputs(), {}
    weight, scale = inputs.values((64, 256), "fp4"), inputs.scales((64, 16), "e4m3")
    for rows in (4, 200):
        x = inputs.values((rows, 256))
        backend.check(x, weight.T, scale_b=scale.T, epilogue="swiglu", out_dtype="e4m3")
        found.update(zip(backend.kinds, backend.steps, strict=True))
    backend.quantize(x, "e5m2", block=(1, 128))
    decode = launches.decode_launch(found["decode"], launches.DecodeSettings(1, 1, 8, 4, 2048))
    others = map(launches.launch_for, (found["pack"], found["finish"], *backend.steps))
    return {launch.name: launch.kernel for launch in (decode, *others)}


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)], ids=str)
@pytest.mark.parametrize("name", ["pack", "finish", "quantize", "decode"])
def test_kernels_compile(kernels, name, capability):
    image = compiler.cubin(kernels[name], capability)
    assert image.startswith(ELF)
    assert f".text.{name}".encode() in image


@pytest.mark.parametrize("a_is_column_major", [False, True])
def test_a_new_m_needs_no_other_kernel(a_is_column_major):
    backend, inputs, needed = Simulated(), Inputs(), set()
    b = inputs.values((48, 64), "e5m2").T
    for m in (129, 130, 132, 200, 256):
        a = inputs.values((m, 64), "e5m2")
        a = np.asfortranarray(a) if a_is_column_major else a
        backend.check(a, b, epilogue="silu")
        assert backend.kinds == ["pack", "pack", "gemm", "finish"]
        needed.add(tuple(launches.launch_for(s).kernel for s in backend.steps if s.kind != "gemm"))
    assert len(needed) == 1


def test_an_older_card_is_refused_by_name(kernels):
    with pytest.raises(lt.NotSupportedError, match=r"8\.0.*7\.5"):
        compiler.cubin(kernels["pack"], (7, 5))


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
