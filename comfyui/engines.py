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
    latest: Engine
    engines: weakref.WeakValueDictionary[Settings, Engine]
    """Those with other settings last as long as ComfyUI keeps the results of their nodes."""


_entries: weakref.WeakKeyDictionary[Any, _Entry] = weakref.WeakKeyDictionary()


def engine_for(owner: object, module: torch.nn.Module, settings: Settings, is_vae: bool = False) -> Engine:
    """`owner` holds the module, and is not held by it."""
    engines = _entries[owner].engines if owner in _entries else weakref.WeakValueDictionary()
    if (engine := engines.get(settings)) is None:
        engine = engines[settings] = Engine(
            module,
            memory_budget=settings.memory_budget or None,
            replay=settings.replay,
            uses_vulkan=settings.device == "vulkan",
            guards_overflow=is_vae,
            cancel_check=comfy.model_management.throw_exception_if_processing_interrupted,
        )
    _entries[owner] = _Entry(type(module if is_vae else owner).__name__, engine, engines)
    return engine


def is_dynamic(holder: Any) -> bool:
    """Whether a patcher or a VAE is under dynamic VRAM, which an older ComfyUI lacks."""
    return hasattr(holder, "is_dynamic") and holder.is_dynamic()


def report() -> Report:
    reports: dict[str, Report] = {}
    for entry in list(_entries.values()):
        for engine in list(entry.engines.values()):
            name = entry.name if entry.name not in reports else f"{entry.name} ({len(reports) + 1})"
            reports[name] = engine.report()
    return Report.total(reports)
