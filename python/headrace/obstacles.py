"""Finds out why the engine cannot be used in this environment, before anything that would fail on it is imported."""

import functools
import importlib
import sys
import warnings
from collections.abc import Iterable
from typing import NoReturn

from headrace import versions
from headrace.errors import EXTENSION_FAILURE, Error, HeadraceWarning


class MissingExtension:
    """Takes the place of an extension that did not load, so that every use of it says why."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else Error(EXTENSION_FAILURE)


def known_without_torch() -> str | None:
    """The part of `obstacle` that shows before torch is imported."""
    return EXTENSION_FAILURE or versions.too_old("torch")


@functools.cache
def obstacle() -> str | None:
    """Why no PyTorch model can be accelerated in this environment, with the remedy; or None. Imports torch."""
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        return f"This part of Headrace needs PyTorch, which does not load ({error}): pip install torch."
    if reason := known_without_torch():
        return reason
    try:
        importlib.import_module("headrace.api")
    except Exception as error:  # Capture uses private parts of torch, which a new release may change in any way.
        return (
            f"Headrace does not load beside torch {torch.__version__} ({type(error).__name__}: {error}). "
            "Update Headrace, or install an earlier torch."
        )
    return None


def obstacle_in(modules: Iterable[object]) -> str | None:
    """An old diffusers stands in the way of its own models only."""
    if "diffusers" not in sys.modules or not (reason := versions.too_old("diffusers")):
        return None
    classes = (cls for module in modules for cls in type(module).__mro__)
    return reason if any(cls.__module__.startswith("diffusers.") for cls in classes) else None


@functools.cache
def warn_once(reason: str) -> None:
    warnings.warn(f"{reason} Until then, PyTorch runs without it.", HeadraceWarning, stacklevel=1)
