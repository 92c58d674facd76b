"""Prints what the project needs with some extras. pip would build the project to install those.

python .ci/requirements.py cu12,test
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import tomllib

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def needed_by(extras: str) -> Iterator[str]:
    for extra in extras.split(","):
        for requirement in PROJECT["optional-dependencies"][extra.strip()]:
            itself = re.fullmatch(rf"{PROJECT['name']}\[(.*)\]", requirement)
            yield from needed_by(itself[1]) if itself else [requirement]


print(*PROJECT["dependencies"], *needed_by(sys.argv[1]), sep="\n")
