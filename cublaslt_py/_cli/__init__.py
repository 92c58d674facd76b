"""The cublaslt-py command."""

import io
import sys
from collections.abc import Sequence

from .._errors import Error
from .parser import parse
from .terminal import INTERRUPTED, printable

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit the locale
    try:
        options = parse(arguments)
        return int(options.run(options))
    except KeyboardInterrupt:
        return INTERRUPTED
    except Error as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    print(f"cublaslt-py: {printable(message)}", file=sys.stderr)
    return 2
