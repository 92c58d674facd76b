"""Reading a file that the user names."""

from pathlib import Path

from .._errors import ArgumentError

MAX_FILE_BYTES = 16_000_000


def read_text(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        try:
            text = file.read(MAX_FILE_BYTES + 1)
        except UnicodeDecodeError:
            raise ArgumentError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    if len(text) > MAX_FILE_BYTES:
        raise ArgumentError(f"{path} is over the limit of 16 MB.")
    return text
