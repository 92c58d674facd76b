"""What tuning gains over torch.mm in bf16, timed afresh once the tuner is done."""

import time
from argparse import Namespace

import cublaslt_py as lt
from figures.tables import verdict
from harness.operands import BF16, Layer
from harness.report import Table, attempt
from harness.runner import run
from harness.timing import duel

LAYERS = ((6144, 4096), (4096, 4096), (4096, 14336), (3072, 768))
BATCH_SIZES = (4, 24, 72, 160, 300, 600, 1100)
SECONDS = 2.8  # a little under the limit, which is on the whole first call
LIMIT_SECONDS = 3


def main(options: Namespace) -> None:
    layers, batch_sizes, seconds = (
        (LAYERS[1:2], (4, 160, 300), 1.0) if options.quick else (LAYERS, BATCH_SIZES, SECONDS)
    )
    table, durations = Table("bf16, by M", "N x K", "algorithm"), []
    for n, k in layers:
        layer = Layer(n, k, BF16)
        for m in batch_sizes:
            with attempt(f"{m}x{n}x{k}"):
                x = layer.activations(m)
                calls = layer.ours(x), layer.peer(x)
                untuned = duel(*calls)
                start = time.perf_counter()
                with lt.autotune(seconds=seconds):
                    calls[0][0]()
                durations.append(time.perf_counter() - start)
                for state, (ours, peer) in {"untuned": untuned, "tuned": duel(*calls)}.items():
                    table.compare(f"{n}x{k}", state, size=m, ours=ours, peers={"`torch.mm`": peer})
    limit = verdict(f"at most {LIMIT_SECONDS} s", max(durations) <= LIMIT_SECONDS)
    table = Table("Time to tune a call", "`seconds`", "the longest", "target")
    table.row(seconds, f"{max(durations):.2f} s", limit)


if __name__ == "__main__":
    run("tuning")
