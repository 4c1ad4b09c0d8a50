"""Chooses the OpenMP library, and so the pool of threads, before the extension is loaded."""

import contextlib
import ctypes
import importlib.util
from pathlib import Path

_NAME = "libgomp.so.1"


def load() -> None:
    """PyTorch's own copy if there is one, whichever of us is imported first: two pools would fight for the cores."""
    for copy in _copies_in_torch():
        with contextlib.suppress(OSError):
            # Globally, as PyTorch loads it. Up to release 2.6 it has another name, and only so do our calls reach it.
            ctypes.CDLL(str(copy), ctypes.RTLD_GLOBAL)
    # The name must be there all the same, and slim containers lack it. If both fail, the extension's import says so.
    for library in (_NAME, str(Path(__file__).parent / "spare" / _NAME)):
        with contextlib.suppress(OSError):
            ctypes.CDLL(library)
            return


def _copies_in_torch() -> list[Path]:
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return []
    return sorted((Path(spec.origin).parent / "lib").glob("libgomp*.so*")) if spec and spec.origin else []
