"""How commands hand over their results."""

import os
from collections.abc import Sequence
from pathlib import Path

from headrace import Error


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves `path` either as it was or complete, whenever the process stops."""
    partial = path.with_name(f".headrace-{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints aligned columns; the first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
