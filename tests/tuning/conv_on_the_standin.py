"""Tunes convolutions on the stand-in GPU, which checks every copy and launch but runs no kernel."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import standin

import cublaslt_py as lt
from cublaslt_py._cli import main, profiler
from cublaslt_py._cli.parser import parse
from cublaslt_py._cli.problems import plan_of
from cublaslt_py._cli.selection import select_cases
from cublaslt_py._tuning import results
from cublaslt_py._tuning.bench import Bench

folder = Path(sys.argv[1])
LINE = ["--images=2", "--image-size=5x6", "--in-channels=32", "--out-channels=16"]
LINE += ["--kernel-size=3", "--padding=1", "--dtype=fp16"]

# With each element's place in memory as its value, the fetched ones show where they came from.
places = np.arange(2 * 5 * 6 * 16, dtype=np.float16)
by_format = places.reshape(2, 16, 5, 6).transpose(0, 2, 3, 1), places.reshape(2, 5, 6, 16)
both = select_cases(parse(["profile", *LINE, "--memory-format=nchw,nhwc"]))
for case, whole in zip(both, by_format, strict=True):
    plan = plan_of(case, 0)
    with contextlib.ExitStack() as resources:
        bench = Bench(plan, resources)
        assert bench.glance(plan.algo, cutoff=1) < 1

        def write(device, addresses, stream, bench=bench, out=plan._operation.places["out"]):
            bench._stream.repeat(addresses[out], places.nbytes, places.view(np.uint8))

        bench._program = lambda algo: SimpleNamespace(run=write)
        sample = bench.inputs.sample
        fetched = bench.result(plan.algo, *sample)
        assert (fetched == whole.reshape(10, 6, 16)[np.ix_(*sample)]).all()

profiler._rates = lambda case, device: (1e12, 1e12)
assert main(["profile", *LINE, f"--save-incorrect={folder}"]) == 1
saved = np.load(next(folder.glob("conv-*.npz")))
shapes = [saved[name].shape for name in ("a", "b", "result")]
assert shapes == [(2, 5, 6, 32), (16, 3, 3, 32), (10, 6, 16)]
assert np.isnan(saved["result"]).all()

# What the command stores is what the call looks up, and another geometry is tuned beside it.
path = folder / "tuning.json"
assert main(["tune", f"--out={path}", "--seconds=0.01", *LINE]) == 0
x, weight, out = (
    standin.Array(np.ones(x, np.float16)) for x in ((2, 32, 5, 6), (16, 32, 3, 3), (2, 16, 5, 6))
)
with lt.autotune(path, seconds=0.01):
    lt.conv(x, weight, padding=1, out=out)
    assert [entry.m for entry in results.read(path)] == [60]
    lt.conv(x, weight, padding=2, dilation=2, out=out)
standin.finish()
assert len(results.read(path)) == 2
