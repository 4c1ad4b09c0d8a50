"""Headrace makes generative models run at compiled speed from the first call, at any size."""

import importlib
from typing import TYPE_CHECKING

from headrace.errors import (
    EXTENSION_FAILURE,
    DeviceError,
    Error,
    HeadraceWarning,
    OutOfMemoryError,
    OutOfRangeError,
    ShapeError,
    UsageError,
)
from headrace.obstacles import MissingExtension, obstacle

if EXTENSION_FAILURE:
    globals()["_core"] = MissingExtension()

from headrace import spill

if TYPE_CHECKING:
    from headrace.api import accelerate, refresh, report, restore
    from headrace.breakdown import Breakdown
    from headrace.comparison import Comparison, check
    from headrace.model import Model
    from headrace.profiler import profiling
    from headrace.reporting import Report
    from headrace.standalone_attention import attention
    from headrace.voice import Voice

__all__ = [
    "Breakdown",
    "Comparison",
    "DeviceError",
    "Error",
    "HeadraceWarning",
    "Model",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Report",
    "ShapeError",
    "UsageError",
    "Voice",
    "accelerate",
    "attention",
    "check",
    "obstacle",
    "profiling",
    "refresh",
    "report",
    "restore",
    "spill",
]

# These import PyTorch, which takes seconds, so they wait for their first use.
_MODULE_OF = {
    "accelerate": "api",
    "refresh": "api",
    "report": "api",
    "restore": "api",
    "attention": "standalone_attention",
    "Comparison": "comparison",
    "check": "comparison",
    "Breakdown": "breakdown",
    "profiling": "profiler",
    "Report": "reporting",
    "Model": "model",
    "Voice": "voice",
}
_NEED_THE_ENGINE_IN_TORCH = ("api", "comparison", "profiler", "standalone_attention")


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("headrace")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    if _MODULE_OF[name] in _NEED_THE_ENGINE_IN_TORCH and (reason := obstacle()):
        from headrace.stand_ins import StandIns

        return getattr(StandIns(reason), name)
    return getattr(importlib.import_module(f"headrace.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
