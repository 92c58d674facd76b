"""The cases and the device that the command's options select."""

from argparse import Namespace

from .. import _runtime
from .._errors import ArgumentError, NotSupportedError
from .cases import Case
from .model_config import model_cases
from .options import CONV_OPTIONS, OPTIONS
from .problem_list import read_problem_list
from .sweeps import expand, parse_sweep


def select_cases(options: Namespace) -> list[Case]:
    given = {name: getattr(options, name) for name in OPTIONS}
    sweeps = {name: parse_sweep(name, ",".join(texts)) for name, texts in given.items() if texts}
    if options.model:
        return model_cases(options.model, options.tp or 1, sweeps)
    if options.tp:
        raise ArgumentError("--tp splits a model's layers, so it needs --model.")
    if not (options.problems or sweeps.keys() >= set("mnk") or sweeps.keys() & CONV_OPTIONS):
        raise ArgumentError(
            "Give --m, --n and --k; or --image-size, --in-channels, --out-channels and "
            "--kernel-size; or --problems; or --model."
        )
    cases = expand(
        read_problem_list(options.problems, sweeps) if options.problems else [{}], sweeps
    )
    if not cases:
        raise ArgumentError(f"{options.problems} has no problems. It needs a header, then rows.")
    return cases


def check_device(device: int) -> None:
    if reason := _runtime.why_no_gpu():
        raise NotSupportedError(f"{reason} Only --dry-run works without a GPU.")
    count = _runtime.driver_call("cuDeviceGetCount")
    if not 0 <= device < count:
        raise ArgumentError(f"--device is {device}, but the GPUs here are 0 to {count - 1}.")
