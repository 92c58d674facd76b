"""The command line's grammar and help."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from .._errors import ArgumentError
from . import info, profile, tune
from .options import CONV_OPTIONS, OPTIONS, flag, parse_size, parse_switch

_EXAMPLES = {
    "info": ["info"],
    "profile": [
        "profile --m 1,16,128:512:128 --n 4096 --k 4096 --dtype bf16,fp8 --epilogue gelu --bias",
        "profile --m 300 --n 4096 --k 4096 --filter 'tile=128x*' --filter split_k=1,2",
        "profile --m 64 --n 4096 --k 4096 --weight-dtype uint4 --scales 1x128 --zero-points uint8",
        "profile --m 1,64,4096 --n 1536 --k 2048 --experts 128 --top-k 8 --epilogue swiglu",
        "profile --images 1,32 --image-size 56x56 --in-channels 64 --out-channels 64 "
        "--kernel-size 3 --padding same --memory-format nchw,nhwc",
        "profile --problems shapes.csv --algorithms all --csv results.csv",
        "profile --problems shapes.csv --dry-run",
    ],
    "tune": [
        "tune --out tuning.json --m 72,160,300 --n 4096 --k 4096,14336",
        "tune --out tuning.json --model config.json --tp 2 --m 32,256",
    ],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    def examples(lines: list[str]) -> str:
        return "examples:" + "".join(f"\n  cublaslt-py {line}" for line in lines)

    parser = _Parser(
        prog="cublaslt-py",
        description="Inspect, profile and tune matrix multiplication on NVIDIA GPUs.",
        epilog=examples([lines[0] for lines in _EXAMPLES.values()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True, metavar="{info,profile,tune}")

    def command(
        name: str, run: Callable[[argparse.Namespace], int], purpose: str
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=examples(_EXAMPLES[name]),
            formatter_class=parser.formatter_class,
            allow_abbrev=False,
        )
        added.set_defaults(run=run)
        return added

    command("info", info.run, "show the cards, the libraries and what is missing")
    _add_profile_options(command("profile", profile.run, "check and time algorithms"))
    _add_tune_options(command("tune", tune.run, "find the fastest algorithms and save them"))
    return parser.parse_args(arguments)


def _add_problem_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "problems",
        "Each option takes a list, such as 1,16; sizes also take ranges, FIRST:LAST:STEP.\n"
        "Every combination is run.",
    )
    conv = parser.add_argument_group(
        "convolutions",
        "In place of --m, --n and --k. For a filter, stride, padding or dilation,\n"
        "one number serves every axis, and 1x2 gives each its own.",
    )
    for name, option in OPTIONS.items():
        add = (conv if name in CONV_OPTIONS else group).add_argument
        alone = {"nargs": "?", "const": "yes"} if option.parse is parse_switch else {}
        add(flag(name), action="append", metavar="LIST", help=option.help, **alone)  # type: ignore[arg-type]
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--problems", type=Path, metavar="CSV", help="a file with a column for each option"
    )
    source.add_argument(
        "--model", type=Path, metavar="CONFIG", help="the layers in a Hugging Face config.json"
    )
    group.add_argument("--tp", type=_count, metavar="N", help="the model's tensor-parallel size")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU (default 0)")
    parser.add_argument("--dry-run", action="store_true", help="only list and check; needs no GPU")


def _add_profile_options(parser: argparse.ArgumentParser) -> None:
    _add_problem_options(parser)
    parser.add_argument(
        "--algorithms",
        choices=("default", "suggested", "all"),
        help="which to run (default: default, or all with --filter)",
    )
    parser.add_argument(
        "--filter",
        action="append",
        default=[],
        metavar="FIELD=LIST",
        help="only algorithms whose field is in the list, where * matches anything",
    )
    parser.add_argument("--no-verify", action="store_true", help="time without checking values")
    output = parser.add_argument_group("output")
    for name, metavar, purpose in (
        ("--csv", "FILE", "write every row as CSV"),
        ("--json", "FILE", "write every row as JSON"),
        ("--plot", "FILE", "draw TFLOP/s as a .png, .svg or .pdf"),
        ("--save-incorrect", "DIR", "save the tensors of each problem's first incorrect row"),
    ):
        output.add_argument(name, type=Path, metavar=metavar, help=purpose)


def _add_tune_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the results file to make or add to"
    )
    parser.add_argument(
        "--seconds", type=_seconds, default=2.0, help="for each problem (default 2)"
    )
    _add_problem_options(parser)


def _count(text: str) -> int:
    try:
        return parse_size(text)
    except ArgumentError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up") from None


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds
