"""What test_standin.py runs. A scenario also fails on any violation that the stand-in records.

To run one: python tests/standin/launch.py --sanitizer thread tests/standin/scenarios.py NAME
"""

import atexit
import gc
import itertools
import os
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import TestCase

import numpy as np
import standin as gpu

import cublaslt_py as lt
from cublaslt_py import _dispatch, _native, _runtime
from cublaslt_py._tuning import state

MIB = 1 << 20
WORKSPACE = 32 * MIB
raises = TestCase().assertRaisesRegex


class Product:
    """A fused call with operands of its own, whose small integers make the result exact."""

    def __init__(self, seed=0, device=0, rows=8, inner=16):
        random = np.random.default_rng(seed)
        shapes = (rows, inner), (inner, 8), (8,), (rows, 8)
        self.a, self.b, self.bias, self.out = (
            gpu.Array(random.integers(-9, 9, shape).astype(np.float32), device) for shape in shapes
        )
        self.expected = self.a.values @ self.b.values + self.bias.values

    def launch(self, stream=None):
        self.out.values[...] = np.nan
        lt.matmul(self.a, self.b, bias=self.bias, out=self.out, stream=stream)

    def verify(self):
        assert np.array_equal(self.out.values, self.expected)

    def run(self, stream=None):
        self.launch(stream)
        self.verify()


kept = []  # freeing an operand that a graph or a stream still uses would be the test's own race


def products(count, **options):
    kept.extend(Product(seed, **options) for seed in range(count))
    return kept[-count:]


def in_threads(*functions):
    """Runs them at once, each in a new thread, and raises what they raise."""
    barrier = threading.Barrier(len(functions))

    def run(function):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(run, functions))


def in_child(function, *arguments):
    """Runs it in a forked process, and returns what it returns, which must be a small number."""
    pid = os.fork()
    if pid == 0:
        try:
            code = function(*arguments) or 0
            assert gpu.violations() == [], gpu.violations()
        except BaseException:
            traceback.print_exc()
            code = 99
        os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def left_when_idle():
    gpu.finish()
    _native.forget_plans()
    lt.release()
    gc.collect()
    gpu.finish()
    lt.release()
    return gpu.live()


def pool_allocations():
    return gpu.count("cuMemAllocFromPoolAsync")


# The stand-in itself


def test_the_stand_in_sees_a_race():
    def race():
        (product,) = products(1)
        product.run(gpu.new_stream())
        product.run(gpu.new_stream())  # into the same `out`
        os._exit(gpu.violations() == ["a race: work that can overlap shares memory"])

    assert in_child(race) == 1


# Plans


def test_each_call_of_a_plan_brings_its_own_numbers():
    (x,) = products(1)
    addend = gpu.Array(np.ones((8, 8), np.float32))
    for alpha, scale_b, beta in ((2, 4, 3), (0.5, -2, 7), (1, 1, 0)):
        lt.matmul(x.a, x.b, addend=addend, alpha=alpha, scale_b=scale_b, beta=beta, out=x.out)
        assert np.array_equal(x.out.values, alpha * scale_b * x.a.values @ x.b.values + beta)
    assert lt.stats()["plan_hits"] == 1


# Results


def test_new_results_and_host_arrays():
    (product,) = products(1)
    a, b, bias = product.a, product.b, product.bias
    result = lt.matmul(a, b, bias=bias)
    assert isinstance(result, lt.Tensor)
    assert np.array_equal(result.numpy(), product.expected)
    assert np.array_equal(lt.matmul(a.values, b.values, bias=bias.values), product.expected)
    assert gpu.count("cublasLtMatmul") == 2
    del result
    assert left_when_idle()["allocations"] == 4


def test_a_warm_call_creates_nothing():
    (product,) = products(1)
    product.run()
    creators = "cublasLtMatmulDescCreate", "cublasLtMatrixLayoutCreate", "cuMemAllocFromPoolAsync"
    cold = [*creators, "cublasLtMatmulAlgoGetHeuristic", "cuStreamSynchronize"]
    before = [gpu.count(function) for function in cold]
    for _ in range(10):
        product.run()
    assert [gpu.count(function) for function in cold] == before


def test_an_operand_outlives_work_on_another_stream():
    (product,) = products(1)
    copy = gpu.Array(product.a.values)
    lt.matmul(copy, product.b, out=product.out, stream=gpu.new_stream())
    before = gpu.count("allocations")
    del copy
    assert gpu.count("allocations") == before
    assert left_when_idle()["allocations"] == 4


# Streams


class CupyArray(gpu.Array):
    def __init__(self, values_or_shape, dtype=None):
        super().__init__(values_or_shape if dtype is None else np.zeros(values_or_shape, dtype))
        kept.append(self)  # the stand-in frees in the order of the legacy stream, unlike CuPy


def with_current_stream(stream, values):
    """An array of a make-believe CuPy, whose current stream is `stream`."""
    if "cupy" not in sys.modules:
        sys.modules["cupy"] = SimpleNamespace(
            __version__="14",
            ndarray=CupyArray,
            cuda=SimpleNamespace(
                alloc=None,  # called only for a result with strides of its own
                get_current_stream=lambda _: SimpleNamespace(ptr=stream),
                memory=SimpleNamespace(OutOfMemoryError=MemoryError),
            ),
            get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
        )
    return CupyArray(values)


def test_a_chain_across_frameworks_and_streams_is_ordered():
    (product,) = products(1)
    current, given = gpu.new_stream(), gpu.new_stream()
    identity, *links = (with_current_stream(current, np.eye(8, dtype="f")) for _ in range(3))
    lt.matmul(product.a, product.b, bias=product.bias, out=links[0])  # on the legacy stream
    lt.matmul(links[0], identity, out=links[1])  # on the current one
    lt.matmul(links[1], identity, out=product.out, stream=given)
    product.verify()


def test_a_given_stream_can_join_a_capture():
    (product,) = products(1)
    current, given = gpu.new_stream(), gpu.new_stream()
    a = with_current_stream(current, product.a.values)
    with gpu.Graph(current) as graph:
        lt.matmul(a, product.b, bias=product.bias, out=product.out, stream=given)
    graph.replay(current)
    product.verify()
    gpu.finish()
    product.run()


# Devices


def test_runs_on_the_operands_device():
    on_first, on_second = products(1, device=0) + products(1, device=1)
    for current in (0, 1, None):
        gpu.set_device(current)
        for product in (on_second, on_first):
            product.run()
            assert gpu.current_device() == current
    assert gpu.count("handles") == lt.stats()["entries"] == 2


def test_restores_the_device_after_an_error():
    (product,) = products(1, device=1)
    gpu.set_device(0)
    gpu.inject("cublasLtMatmul")
    with raises(lt.CublasError, "CUBLAS_STATUS_INTERNAL_ERROR"):
        product.launch()
    assert gpu.current_device() == 0
    with raises(lt.ArgumentError, "16"):
        lt.matmul(product.a, product.a)
    assert gpu.current_device() == 0
    product.run()


def test_refuses_an_operand_on_another_device():
    here, there = products(1, device=1) + products(1, device=0)
    here.run()  # so that a plan for these shapes is in the cache
    gpu.set_device(0)
    for name in ("b", "bias", "out"):
        arguments = {"b": here.b, "bias": here.bias, "out": here.out, name: getattr(there, name)}
        with raises(lt.ArgumentError, rf"\b{name}\b.*(device|GPU|cuda)"):
            lt.matmul(here.a, **arguments)
    assert gpu.count("cublasLtMatmul") == 1
    assert gpu.current_device() == 0


def test_kernels_load_on_each_device():
    for product in products(1, device=1) + products(1, device=0):
        lt.matmul(product.a, product.b, epilogue="silu", out=product.out)
    assert gpu.count("cuLaunchKernelEx") == 2


# Workspace and scratch


def test_one_thread_alternates_two_streams():
    work = [(product, gpu.new_stream()) for product in products(2)]
    for _ in range(50):
        for product, stream in work:
            product.run(stream)


def test_scratch_is_not_shared_between_streams():
    work = [(product, gpu.new_stream()) for product in products(2)]
    assert lt.plan(kept[0].a, kept[0].b, epilogue="silu").scratch_bytes > 0
    for product, stream in work * 5:
        lt.matmul(product.a, product.b, epilogue="silu", out=product.out, stream=stream)


def test_an_idle_workspace_moves_to_another_stream():
    first, second = products(2)
    first.run(gpu.new_stream())
    gpu.finish()
    before = pool_allocations()
    second.run(gpu.new_stream())
    assert pool_allocations() == before


def test_a_reused_stream_handle_is_another_stream():
    first, second = products(2)
    stream = gpu.new_stream()
    first.run(stream)
    gpu.call("cuStreamDestroy_v2", stream)
    assert gpu.new_stream() == stream
    second.run(stream)


def test_each_thread_has_its_own_default_stream():
    for product in products(3):
        in_threads(lambda product=product: product.run(gpu.PER_THREAD_STREAM))
    assert gpu.count("handles") == 1


def test_threads_have_their_own_descriptors():
    first, second = products(2)
    first.run()
    # The second call comes between the first's setting of its bias pointer and its launch.
    gpu.before("cublasLtMatmul", lambda: in_threads(second.run))
    first.run()
    second.verify()


def test_many_threads_on_many_streams():
    def worker(rows):
        work = [(product, gpu.new_stream()) for product in own[rows]]
        for product, stream in work * 40:
            product.run(stream)

    def janitor():
        for _ in range(100):
            gpu.finish()
            lt.release()
            lt.stats()
            _native.forget_plans()

    own = {rows: products(2, rows=8 + rows % 2) for rows in range(8)}
    gpu.slow_down()
    in_threads(janitor, *(lambda rows=rows: worker(rows) for rows in own))
    assert left_when_idle()["allocations"] == 4 * len(kept)


def test_threads_start_together():
    work = products(8)
    lt.plan(work[0].a, work[0].b)  # or loading the libraries would make them take turns
    gpu.slow_down()
    in_threads(*(product.run for product in work))
    assert lt.stats()["entries"] == 9


def test_memory_follows_live_threads():
    (product,) = products(1)
    product.run()
    waits = gpu.count("cuStreamSynchronize")
    for _ in range(3000):
        thread = threading.Thread(target=product.run)
        thread.start()
        thread.join()
        gpu.finish()
    assert gpu.count("cublasLtMatmul") == 3001
    assert gpu.count("handles") == lt.stats()["entries"] == 2
    assert lt.stats()["workspace_bytes"] == 2 * WORKSPACE
    assert gpu.count("cuStreamSynchronize") == waits + 1  # for the second workspace


def test_release_frees_only_what_is_idle():
    (product,) = products(1)
    product.run(stream := gpu.new_stream())
    assert lt.release() == 0
    gpu.finish()
    assert lt.release() == WORKSPACE
    assert lt.stats()["workspace_bytes"] == lt.release() == 0
    product.run(stream)
    gpu.finish()
    freed = []
    gpu.before("cublasLtMatmul", lambda: freed.extend(in_threads(lt.release)))
    product.run(stream)
    assert freed == [0]


# Graphs


def test_a_cold_call_can_be_captured():
    (product,) = products(1)
    with gpu.Graph(stream := gpu.new_stream()) as graph:
        product.launch(stream)
    assert np.isnan(product.out.values).all()
    graph.replay(stream)
    product.verify()


def test_graphs_share_nothing_with_each_other_or_eager_calls():
    eager, *captured = products(3)
    eager.run(stream := gpu.new_stream())
    graphs = []
    for product in captured:
        with gpu.Graph(stream) as graph:
            product.launch(stream)
        graphs.append(graph)
    for graph, product in zip(graphs, captured, strict=True):
        graph.replay(gpu.new_stream())
        product.verify()
    eager.run(stream)


def test_a_graph_outlives_its_thread():
    def capture():
        with gpu.Graph(stream) as graph:
            product.launch(stream)
        return graph

    (product,) = products(1)
    stream = gpu.new_stream()
    (graph,) = in_threads(capture)
    assert (lt.release(), lt.stats()["graph_bytes"]) == (0, MIB)
    graph.replay(stream)
    product.verify()
    graph.destroy()
    assert lt.release() == 0  # its replay is still under way
    gpu.finish()
    assert lt.release() == MIB  # what the stand-in's algorithm asks for


def test_a_graphs_calls_share_scratch_only_on_one_stream():
    first, second, third = products(3)
    stream, side = gpu.new_stream(), gpu.new_stream()
    with gpu.on_device(0), gpu.Graph(stream):
        first.launch(stream)
        second.launch(stream)
        assert lt.stats()["graph_bytes"] == MIB
        event = gpu.made_by("cuEventCreate", 0)
        gpu.call("cuEventRecord", event, stream)
        gpu.call("cuStreamWaitEvent", side, event, 0)
        third.launch(side)
    assert lt.stats()["graph_bytes"] == 2 * MIB


def test_other_threads_leave_a_capture_intact():
    def come_and_go():
        other.run(side)
        lt.matmul(other.a, other.b, stream=side)
        gpu.finish()
        lt.release()

    product, other = products(2)
    stream, side = gpu.new_stream(), gpu.new_stream()
    with gpu.Graph(stream) as graph:
        product.launch(stream)
        in_threads(come_and_go)
    graph.replay(stream)
    product.verify()


# Faults


def test_out_of_memory():
    first, second = products(2)
    stream, side = gpu.new_stream(), gpu.new_stream()
    for capacity, call in (
        (MIB, lambda: first.run(stream)),  # no room for the algorithm's workspace
        (2 * MIB, lambda: second.run(side)),  # nor for a second stream's
        (2 * MIB, lambda: lt.matmul(first.a, first.b)),  # nor for a result
    ):
        gpu.set_capacity(capacity)
        before = gpu.count("allocations")
        with raises(lt.CudaError, "CUDA_ERROR_OUT_OF_MEMORY"):
            call()
        assert gpu.count("allocations") == before
        gpu.set_capacity(4 * MIB)
        call()


def test_a_call_without_scratch_takes_no_workspace():
    x, out = (gpu.Array(np.ones((8, n), np.float16)) for n in (64, 8))
    in_threads(lambda: lt.linear(x, x, out=out))
    assert gpu.count("cuLaunchKernelEx") == 1
    assert (pool_allocations(), gpu.count("handles")) == (0, 0)


def test_a_backlog_borrows_once():
    (first, second), side = products(2), gpu.new_stream()
    first.run(gpu.new_stream())  # keeps the workspace busy
    for _ in range(20):
        second.run(side)
    assert pool_allocations() == 2
    assert left_when_idle()["allocations"] == 4 * len(kept)


def test_threads_default_streams_keep_their_own_loans():
    def work(product):
        product.run(gpu.new_stream())  # keeps this thread's workspace busy
        for _ in range(5):
            in_step.wait()
            other[product].run(gpu.PER_THREAD_STREAM)

    in_step, (first, second, *rest) = threading.Barrier(2), products(4)
    other = dict(zip((first, second), rest, strict=True))
    in_threads(lambda: work(first), lambda: work(second))
    assert pool_allocations() == 4


def test_batch_invariance_gets_a_finish_where_gelu_would_round_first():
    x = gpu.Array(np.ones((64, 64), np.float16))
    steps = lt.plan(x, x, epilogue="gelu", batch_invariant=True).steps
    assert [step.kind for step in steps] == ["gemm", "finish"]


def test_busy_threads_all_get_their_turns():
    x = gpu.Array(np.ones((8, 64), np.float16))
    kept.extend(outs := [gpu.Array(np.ones((8, 8), np.float16)) for _ in range(4)])
    # Views are read without Python, so the launches come quickly enough for turns.
    x, *outs = (lt.view(array, "float16") for array in (x, *outs))
    in_threads(*(lambda out=out: [lt.linear(x, x, out=out) for _ in range(2000)] for out in outs))
    assert gpu.count("cuLaunchKernelEx") == 8000


def test_a_card_without_memory_pools():
    (product,) = products(1)
    gpu.inject("cuMemPoolCreate", status=801)
    with raises(lt.CudaError, "no memory pools.*pass torch"):
        product.run()
    a = with_current_stream(0, product.a.values)
    lt.matmul(a, product.b, bias=product.bias, out=product.out)
    product.verify()
    assert lt.release() == lt.stats()["pool_bytes"] == 0


def test_a_kernel_that_finds_no_room_is_loaded_again():
    (product,) = products(1)
    gpu.inject("cuModuleLoadData", status=2)
    lt.matmul(product.a, product.b, epilogue="silu", out=product.out)
    assert (gpu.count("cuModuleLoadData"), gpu.count("cuLaunchKernelEx")) == (2, 1)


def test_every_call_can_fail():
    """Fails the first call into the stand-in, in a fresh process; then the second; and so on."""
    first, second = products(2, device=1)
    stream, side = gpu.new_stream(1), gpu.new_stream(1)
    gpu.set_device(0)

    def workload():
        first.run(stream)
        second.run(side)
        assert np.array_equal(lt.matmul(first.a, first.b, bias=first.bias).numpy(), first.expected)
        gpu.finish()
        lt.release()
        first.run(stream)

    def fail(skip):
        gpu.inject(skip=skip)
        try:
            workload()
        except (lt.CudaError, lt.CublasError) as error:
            assert error.status in (gpu.CUDA_ERROR_UNKNOWN, gpu.CUBLAS_STATUS_INTERNAL_ERROR)
            assert error.status_name in str(error)
        function = gpu.injected_into()
        assert gpu.current_device() == 0 or function == "cuCtxSetCurrent", function
        gpu.finish()
        workload()
        left = left_when_idle()
        assert left == expected, (function, left)
        return function == ""

    expected = gpu.live() | {"streams": 3, "events": 1, "pools": 1}
    expected |= {"handles": 1, "descriptors": 1, "preferences": 1}
    # So that the children need not each load and collect the same things.
    _runtime.driver_call("cuDriverGetVersion")
    _runtime.cublas_version()
    gc.freeze()
    for skip in itertools.count():
        outcome = in_child(fail, skip)
        assert outcome in (0, 1), f"call {skip}"
        if outcome == 1:
            break
    assert skip > 100


# Fork and shutdown


def test_fork():
    def refused():
        with raises(lt.Error, "spawn"):
            product.launch()
        assert lt.release() == lt.stats()["entries"] == 0
        before = gpu.live()
        results.clear()
        _native.forget_plans()
        gc.collect()
        assert gpu.live() == before  # they are the parent's

    (product,) = products(1)
    assert lt.release() == lt.stats()["entries"] == 0
    assert in_child(product.run) == 0
    results = [lt.matmul(product.a, product.b)]
    assert in_child(refused) == 0
    product.run()


def tune_in_a_daemon_thread():
    def tune():
        with lt.autotune(seconds=60):
            product.launch()

    (product,) = products(1)
    threading.Thread(target=tune, daemon=True).start()


def test_shutdown_while_tuning():
    def stall():
        tuning.set()
        time.sleep(0.5)

    tuning = threading.Event()
    gpu.before("cuEventElapsedTime", stall)
    tune_in_a_daemon_thread()
    assert tuning.wait(60)


def test_shutdown_during_a_call_that_outlasts_its_patience():
    def endless(*_):
        planning.set()
        while True:
            time.sleep(0.001)

    class Slow:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)  # so that the thread asks for the GIL after Python has begun to finalize

    planning, _dispatch.default_plan = threading.Event(), endless
    tune_in_a_daemon_thread()
    assert planning.wait(60)
    sys.slow = Slow()


def test_tuning_blocks_no_other_threads_call():
    def others():
        in_threads(warm.run, lambda: new.run(gpu.new_stream()))
        served.append(len(state._known))

    (tuned,), (warm,), (new,), served = *(products(1, rows=n) for n in (8, 16, 24)), []
    warm.run()
    with lt.autotune(seconds=0.05):
        in_threads(warm.run)
        gpu.before("cuEventElapsedTime", others)
        tuned.run()
        assert (served, len(state._known)) == ([0], 1)
    assert len(state._known) == 3


def test_shutdown_with_daemon_threads_and_a_live_result():
    def loop(product, stream):
        for turn in itertools.count():
            lt.matmul(product.a, product.b, stream=stream)
            if turn == 10:
                running.release()

    running = threading.Semaphore(0)
    for product in products(3):
        threading.Thread(target=loop, args=(product, gpu.new_stream()), daemon=True).start()
        running.acquire()
    (last,) = products(1)
    kept.append(result := lt.matmul(last.a, last.b))
    kept.append(result.__dlpack__())
    atexit.register(last.run)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
