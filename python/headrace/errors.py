"""Headrace's errors and its warning. Every error derives from Error."""

from headrace._core import DeviceError, Error, OutOfMemoryError, OutOfRangeError, ShapeError

__all__ = ["DeviceError", "Error", "HeadraceWarning", "OutOfMemoryError", "OutOfRangeError", "ShapeError", "UsageError"]


class UsageError(Error, ValueError):
    """A Headrace function was given an argument that it cannot use."""


class HeadraceWarning(UserWarning):
    """Something runs more slowly, or less safely, than the user would expect."""
