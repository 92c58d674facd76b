"""Times experts on the stand-in GPU, which checks every copy and launch but runs no kernel."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import standin

import cublaslt_py as lt
from cublaslt_py._cli import main, profiler
from cublaslt_py._cli.cases import Case
from cublaslt_py._cli.problems import plan_of
from cublaslt_py._tuning import results
from cublaslt_py._tuning.bench import COLD_L2_SIZES, Bench

folder = Path(sys.argv[1])
L2_BYTES, EXPERT_BYTES = 64 << 10, 64 * 128 * 2
CASE = Case(m=1, n=64, k=128, dtype="float16", experts=16, top_k=2, combine=True)

# Before a call meets an expert's weights again, enough others have been read to push them out.
plan, calls = plan_of(CASE, 0), []
with contextlib.ExitStack() as resources:
    bench = Bench(plan, resources)
    recorder = SimpleNamespace(run=lambda device, addresses, stream: calls.append(addresses.copy()))
    bench._run(recorder, 2 * bench._rotation.calls)
    b, indices = (plan._operation.places[slot] for slot in ("b", "experts"))
    read = [
        call[b] + int(expert) * EXPERT_BYTES
        for call in calls
        for expert in bench._stream.download(call[indices], 2, np.dtype(np.int32))
    ]
    cycle = read[: len(read) // 2]
    assert read == 2 * cycle
    assert len(set(cycle)) == len(cycle) == COLD_L2_SIZES * L2_BYTES // EXPERT_BYTES
    assert max(cycle) - min(cycle) < COLD_L2_SIZES * L2_BYTES, "there are needless copies"

profiler._rates = lambda case, device: (1e12, 1e12)
line = ["--m=1", "--n=64", "--k=128", "--dtype=fp16", "--experts=16", "--top-k=2", "--combine"]
assert main(["profile", *line, f"--save-incorrect={folder}"]) == 1
saved = np.load(next(folder.glob("*.npz")))
assert (saved["result"].shape, saved["experts"].shape) == ((1, 1, 64), (1, 2, 1))
assert np.isnan(saved["result"]).all()

# What the command stores is what the call looks up, and another call is tuned beside it.
path = folder / "tuning.json"
assert main(["tune", f"--out={path}", "--seconds=0.01", *line]) == 0
x, weight, out = (
    standin.Array(np.ones(x, np.float16)) for x in ((1, 2, 128), (16, 64, 128), (1, 64))
)
chosen, combine = standin.Array([[0, 1]]), standin.Array(np.ones((1, 2), np.float32))
with lt.autotune(path, seconds=0.01):
    lt.routed_linear(x, weight, chosen, combine=combine, out=out)
    assert len(results.read(path)) == 1
    x.values = x.values[:, 0]
    lt.grouped_linear(x, weight, standin.Array([1] * 16), out=out)
standin.finish()
assert len(results.read(path)) == 2
