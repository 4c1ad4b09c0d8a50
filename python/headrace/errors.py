"""Headrace's errors and its warning. Every error derives from Error."""

from typing import TYPE_CHECKING

from headrace import onednn, openmp

__all__ = ["DeviceError", "Error", "HeadraceWarning", "OutOfMemoryError", "OutOfRangeError", "ShapeError", "UsageError"]

EXTENSION_FAILURE: str | None = None
"""Why the compiled extension did not load. The package still does, so that a program can go on without it."""

openmp.load()
onednn.load()  # Second, as it needs OpenMP.
try:
    from headrace._core import DeviceError, Error, OutOfMemoryError, OutOfRangeError, ShapeError
except ImportError as failure:
    EXTENSION_FAILURE = (
        f"Headrace's compiled extension does not load ({failure}). Install Headrace again, with this Python's pip."
    )
    if not TYPE_CHECKING:
        Error = type("Error", (RuntimeError,), {})
        DeviceError = type("DeviceError", (Error,), {})
        OutOfMemoryError = type("OutOfMemoryError", (Error,), {})
        OutOfRangeError = type("OutOfRangeError", (Error, IndexError), {})
        ShapeError = type("ShapeError", (Error,), {})


class UsageError(Error, ValueError):
    """A Headrace function was given an argument that it cannot use."""


class HeadraceWarning(UserWarning):
    """Something runs more slowly, or less safely, than the user would expect."""
