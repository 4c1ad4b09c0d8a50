"""An engine for each loaded model. It lives as long as the model, so plans outlast the nodes that are run again."""

import weakref
from typing import Any, NamedTuple

import comfy.model_management
import torch

from headrace.plugin import Engine
from headrace.reporting import Report


class Settings(NamedTuple):
    memory_budget: str
    replay: bool
    device: str = "auto"


class _Entry(NamedTuple):
    name: str
    settings: Settings
    engine: Engine


_entries: weakref.WeakKeyDictionary[Any, _Entry] = weakref.WeakKeyDictionary()


def engine_for(owner: object, module: torch.nn.Module, settings: Settings, is_vae: bool = False) -> Engine:
    """`owner` holds the module, and is not held by it."""
    if owner not in _entries or _entries[owner].settings != settings:
        engine = Engine(
            module,
            memory_budget=settings.memory_budget or None,
            replay=settings.replay,
            uses_vulkan=settings.device == "vulkan",
            guards_overflow=is_vae,
            cancel_check=comfy.model_management.throw_exception_if_processing_interrupted,
        )
        _entries[owner] = _Entry(type(module if is_vae else owner).__name__, settings, engine)
    return _entries[owner].engine


def report() -> Report:
    reports: dict[str, Report] = {}
    for entry in list(_entries.values()):
        name = entry.name if entry.name not in reports else f"{entry.name} ({len(reports) + 1})"
        reports[name] = entry.engine.report()
    return Report.total(reports)
