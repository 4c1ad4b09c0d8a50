"""Loads oneDNN from its Python package, before the extension asks for it by name."""

import contextlib
import ctypes
from importlib import metadata

_NAME = "libdnnl.so.3"


def load() -> None:
    """The package puts the library outside site-packages, and may be in another environment than Headrace.

    So no search path in the extension would suit every installation. If this fails, the extension's import says so.
    """
    with contextlib.suppress(metadata.PackageNotFoundError, OSError):
        for file in metadata.files("onednn-cpu-gomp") or ():
            if file.name == _NAME:
                ctypes.CDLL(str(file.locate()))
