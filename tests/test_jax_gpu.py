"""A plan inside XLA's programs: its graphs, scratch, tuning and compilation cache."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.conv import expect_conv
from support.inputs import two_to_a_byte
from support.processes import run_python
from support.reference import assert_within, expect

import cublaslt_py as lt
from cublaslt_py import _plan

pytestmark = pytest.mark.gpu
LAYERS = 6  # XLA makes no graph of fewer than five


def chain(x, w):
    for _ in range(LAYERS):
        x = lt.matmul(x, w, alpha=-1)
    return x


def rotation(jax, width, dtype):
    """Each layer moves the columns by one, so that a step that is lost or stale shows."""
    return jax.numpy.asarray(np.roll(np.eye(width), 1, 1), dtype)


def kernels_and_launches(torch, work):
    """A graph's kernels run with no launch of their own."""
    with torch.profiler.profile(acc_events=True) as profile:
        work()
    kernels = sum(x.device_type == torch.autograd.DeviceType.CUDA for x in profile.events())
    return kernels, sum("LaunchKernel" in x.name for x in profile.events())


@pytest.mark.parametrize(
    ("width", "dtype", "has_scratch"), [(128, "bfloat16", False), (1001, "float8_e4m3fn", True)]
)
def test_xlas_graph_follows_its_buffers(jax, torch, inputs, width, dtype, has_scratch):
    def model(x, w):
        for _ in range(LAYERS):
            x = lt.linear(x, w, alpha=-1)
        return x, lt.linear(x[:0], w)

    w, jitted, kept = rotation(jax, width, dtype), jax.jit(model), []
    assert bool(lt.plan_for(lt.linear, w[:40].astype("bfloat16"), w).scratch_bytes) == has_scratch
    before = lt.stats()
    for i in range(20):  # more than XLA keeps traces of
        x = inputs.values((40, width), "bf16")
        arguments = jax.device_put(x), w.copy() if i % 3 else w
        kept += arguments, jitted(*arguments)[0]
        assert np.array_equal(kept[-1], np.roll(x, -LAYERS, 1))
    kernels, launches = kernels_and_launches(
        torch, lambda: [jitted(*arguments)[0].block_until_ready().shape for _ in range(20)]
    )
    assert kernels >= 20 * LAYERS > 2 * launches
    for name in ("workspace_bytes", "pool_bytes", "graph_bytes"):
        assert lt.stats()[name] <= before[name]


@pytest.mark.parametrize("dtype", ["bf16", "int4"])
def test_a_transposed_weight_is_not_copied(jax, inputs, dtype):
    x, w = inputs.values((4, 512), "bf16"), inputs.values((1024, 512), dtype)
    compiled = jax.jit(lambda x, w: lt.matmul(x, w.T)).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.size // 4
    assert_within(np.asarray(compiled(x, w)), *expect(x, w.T))


def test_transposing_never_changes_a_meaning(jax, inputs):
    x, w = inputs.values((4, 64), "bf16"), inputs.values((64, 32), "int4")
    linear = jax.jit(lambda x, stored: lt.matmul(x, stored.T, b_dtype="int4"))
    assert_within(np.asarray(linear(x, two_to_a_byte(w).T)), *expect(x, w))

    call = {"x": inputs.values((2, 9, 8, 64), "bf16"), "channels_last": True}
    call["weight"] = inputs.values((32, 64, 3, 2), "bf16")
    for stored in ((2, 3, 1, 0), (0, 2, 3, 1)):
        back = tuple(np.argsort(stored))
        conv = jax.jit(lambda x, w, back=back: lt.conv(x, w.transpose(back), channels_last=True))
        result = conv(call["x"], call["weight"].transpose(stored))
        assert_within(np.asarray(result), *expect_conv(call))


@pytest.mark.parametrize("offset", [8, 1])
def test_an_imported_array_may_start_anywhere(jax, torch, inputs, offset):
    values = inputs.values((264, 264))
    memory = torch.empty(offset + values.size, dtype=torch.float16, device="cuda")
    imported = jax.dlpack.from_dlpack(memory[offset:].view(264, 264).copy_(torch.tensor(values)))
    assert_within(np.asarray(lt.matmul(imported, imported)), *expect(values, values))


def test_a_warm_call_runs_no_python_of_ours(jax):
    x, w = jax.numpy.ones((4, 64), "float16"), rotation(jax, 64, "float16")
    jitted, frames = jax.jit(chain), []
    jitted(x, w).block_until_ready()
    sys.setprofile(lambda frame, *_: frames.append(frame.f_code.co_filename))
    try:
        result = jitted(x + 1, w).block_until_ready()
    finally:
        sys.setprofile(None)
    assert (result == 2).all()
    assert frames
    assert not [name for name in frames if name.startswith(lt.__path__[0])]
    assert "callback" not in jitted.lower(x, w).as_text()


def test_threads_share_a_program(jax):
    def work(value):
        x = jax.numpy.full((40, 1001), value, "float16")
        return all((np.asarray(jitted(x, w)) == value).all() for _ in range(20))

    jitted, w = jax.jit(chain), rotation(jax, 1001, "float16")
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_pinned_and_tuned_algorithms_are_compiled_in(jax, monkeypatch, tmp_path):
    bound, program = [], _plan.Plan._program
    monkeypatch.setattr(_plan.Plan, "_program", lambda x: bound.append(x.algo) or program(x))
    x, w = jax.numpy.ones((24, 200), "float16"), jax.numpy.ones((136, 200), "float16")
    default, other, *_ = lt.plan_for(lt.linear, x, w).algorithms()
    for call, algo in (
        (lt.linear, default),
        (jax.jit(lambda *x: lt.linear(*x, algo=other)), other),
    ):
        bound.clear()
        assert (call(x, w) == 200).all()
        assert set(bound) == {algo}
    with pytest.raises(lt.ArgumentError, match="does not fit"):
        jax.jit(lambda *x: lt.linear(*x, algo=lt.Algo("none")))(x, w)

    with lt.autotune(tmp_path / "tuning.json", seconds=0.2):
        assert (lt.linear(x, w) == 200).all()
    assert lt.load_tuning(tmp_path / "tuning.json") == 1
    tuned = lt.plan_for(lt.linear, x, w).algo
    bound.clear()
    assert (lt.linear(x, w) == 200).all()
    assert set(bound) == {tuned}


IN_A_NEW_PROCESS = """
import pickle, sys
from pathlib import Path
import cublaslt_py as lt, jax, jax.numpy as jnp
from jax.experimental import serialize_executable

jax.config.update("jax_compilation_cache_dir", sys.argv[1] + "/cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events, saved = [], Path(sys.argv[1], "executable")
x = jnp.ones((4, 4), "float32")
if saved.exists():
    lt.matmul(x, x, alpha=5)  # so that the two processes have not planned the same calls
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
assert jax.jit(lambda x: lt.matmul(x, x, alpha=2))(x).tolist() == [[8] * 4] * 4
print(any("cache_hits" in event for event in events))
if saved.exists():
    serialize_executable.deserialize_and_load(*pickle.loads(saved.read_bytes()))(x).tolist()
other = jax.jit(lambda x: lt.matmul(x, x, alpha=3)).lower(x).compile()
saved.write_bytes(pickle.dumps(serialize_executable.serialize(other)))
"""


def test_the_compilation_cache_works_and_a_serialized_program_says_why_not(jax, tmp_path):
    first, second = (run_python("-c", IN_A_NEW_PROCESS, tmp_path) for _ in range(2))
    assert (first.returncode, first.stdout.strip()) == (0, "False"), first.stderr
    assert second.stdout.strip() == "True", second.stderr
    assert "planned in another process" in second.stderr
