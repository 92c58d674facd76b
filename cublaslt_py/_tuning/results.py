"""The results file. docs/tuning.md describes its format."""

import dataclasses
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import _runtime
from .._errors import TuningFileError
from .._model.algo import Algo
from .._model.problem import Problem

FORMAT = "cublaslt-py tuning"
VERSION = 1
MAX_BYTES = 64_000_000
LOCK_SECONDS = 60

# Version 1's fields, frozen: the file does not follow the classes that it is read into.
ALGO_FIELDS = {"provider": str, "id": int, "tile": str, "stages": str, "cluster": str}
ALGO_FIELDS |= dict.fromkeys(("split_k", "reduction", "swizzle", "custom", "inner_shape"), int)
_FIELDS: dict[str, type] = {"card": str, "cublas": int, "problem": str, "m": int, "algo": Algo}
_FIELDS |= {"microseconds": float, "default": Algo, "default_microseconds": float}


@dataclasses.dataclass(frozen=True)
class Finding:
    """What tuning one problem found. `algo` is `default` where nothing beat it."""

    card: str
    cublas: int
    problem: str  # with "M" for the number of rows
    m: int
    algo: Algo
    microseconds: float
    default: Algo
    default_microseconds: float

    @property
    def key(self) -> tuple[str, int, str, int]:
        return self.card, self.cublas, self.problem, self.m

    @property
    def gain(self) -> float:
        return self.default_microseconds / self.microseconds


def key_of(problem: Problem) -> tuple[str, int, str, int]:
    """The key of the finding that tuning this problem gives."""
    assert problem.device is not None
    card, problem = _runtime.card(problem.device), problem.simplified()
    return card.name, card.cublas_version, problem.key("M"), problem.m


def configuration(algo: Algo) -> dict[str, Any]:
    return {name: getattr(algo, name) for name in ALGO_FIELDS}


def read(path: Path) -> list[Finding]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise TuningFileError(
            f"The tuning file {path} does not exist. Make it with `cublaslt-py tune --out {path} "
            f"...`, or by running your program inside `with lt.autotune({str(path)!r}):`."
        ) from None
    except OSError as error:
        raise TuningFileError(f"Cannot read the tuning file {path}: {error.strerror}.") from None
    try:
        return _parse(data)
    except ValueError as error:
        raise TuningFileError(
            f"Cannot use the tuning file {path}: {error}. It was left as it is; "
            "restore it or name another file."
        ) from None


def merge(path: Path, findings: Iterable[Finding]) -> list[Finding]:
    """Adds findings to a file, made if need be, and returns all that it then holds."""
    from filelock import FileLock, Timeout

    try:
        path = Path(os.path.realpath(path))  # so that a link stays a link and shares the lock
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", timeout=LOCK_SECONDS):
            exists = path.exists()
            stored = {finding.key: finding for finding in read(path)} if exists else {}
            merged = stored | {finding.key: finding for finding in findings}
            if merged != stored or not exists:
                _replace(path, _serialize(merged[key] for key in sorted(merged)))
    except Timeout as error:
        raise TuningFileError(
            f"Cannot save {path}: another process has held {error.lock_file} for {LOCK_SECONDS} s."
        ) from None
    except OSError as error:
        raise TuningFileError(
            f"Cannot save the tuning file {path}: {error.strerror}. Name a file in a writable "
            "directory, or only read it with lt.load_tuning."
        ) from None
    return list(merged.values())


def _replace(path: Path, data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise TuningFileError(f"The tuning file {path} would pass 64 MB. Name another file.")
    draft = Path(f"{path}.tmp")  # the lock guards it, and a killed writer's is simply reused
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)


def _serialize(findings: Iterable[Finding]) -> bytes:
    records = [{name: getattr(finding, name) for name in _FIELDS} for finding in findings]
    document = {"format": FORMAT, "version": VERSION, "entries": records}
    return json.dumps(document, indent=2, default=configuration).encode() + b"\n"


def _parse(data: bytes) -> list[Finding]:
    if len(data) > MAX_BYTES:
        raise ValueError("it is over the limit of 64 MB")
    if not data.strip():
        raise ValueError("it is empty")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is cut short or is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}", so it is some other JSON file')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"its format version, {version}, is newer than this cublaslt-py's, {VERSION}; "
            "upgrade cublaslt-py to read it"
        )
    if version != VERSION or not isinstance(document.get("entries"), list):
        raise ValueError(f'it needs "version": {VERSION} and a list of "entries"')
    items = enumerate(document["entries"], 1)
    return [Finding(**_record(_FIELDS, item, f"entry {i}")) for i, item in items]


def _record(types: dict[str, type], item: object, where: str) -> dict[str, Any]:
    """The values of a JSON object that has exactly these fields."""
    if not isinstance(item, dict):
        raise ValueError(f"{where} is not an object")
    if odd := sorted(types.keys() ^ item.keys()):
        raise ValueError(f"{where} {'lacks the' if odd[0] in types else 'has a'} field {odd[0]!r}")
    return {name: _value(types[name], item[name], f"{where}'s {name}") for name in types}


def _value(kind: type, value: Any, where: str) -> Any:
    if kind is Algo:
        return Algo(**_record(ALGO_FIELDS, value, where))
    if kind is str:
        valid, wanted = type(value) is str, "text"
    elif kind is int:
        valid, wanted = type(value) is int and abs(value) < 2**31, "a whole number under 2^31"
    else:
        valid, wanted = type(value) in (int, float) and 0 < value < 1e12, "a positive time"
    if not valid:
        raise ValueError(f"{where} is {value!r:.40}, not {wanted}")
    return value
