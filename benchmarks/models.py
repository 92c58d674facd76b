"""Whole transformers models before and after `convert`. `--only` takes the names in `main`."""

from argparse import Namespace
from functools import partial

import transformers

from harness.memory import Memory
from harness.report import attempt
from harness.runner import run, wanted
from model_parts import gpt_oss, graphs, loading, reach, small


def main(options: Namespace) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Those timed on the host come before the compiler, whose workers compete for it as they start.
    parts = {
        "Llama": graphs.llama,
        "Qwen": graphs.qwen,
        "gpt-oss": gpt_oss.experts,
        "MiniLM": partial(small.minilm, options.minilm),
        "autocast": small.autocast,
        "operator": small.operator,
        "compiled": small.compiled,
        "loading": loading.peaks,
        "reach": reach.shares,
    }
    for name, part in parts.items():
        if wanted(options, name):
            with attempt(name):
                Memory.after_release()
                part()


if __name__ == "__main__":
    run("models")
