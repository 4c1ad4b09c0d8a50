"""How commands hand over their results."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from headrace import Error

PARTIAL_FILES = ".headrace-*.partial"


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Leaves `path` either as it was or complete, whenever the process stops."""
    partial = path.with_name(PARTIAL_FILES.replace("*", str(os.getpid())))
    try:
        with partial.open("wb") as file:
            yield file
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
