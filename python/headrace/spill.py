"""Gives any PyTorch code host memory when the GPU is full, instead of an error. See docs/spilling.md."""

import os
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace import _core, obstacles
from headrace.errors import EXTENSION_FAILURE, DeviceError, HeadraceWarning
from headrace.import_hook import after_import
from headrace.sizes import format_bytes, parse_bytes

__all__ = ["Status", "enable", "is_enabled", "make_room", "status"]

_is_awaiting_torch = False
_is_installed = False


@dataclass(frozen=True)
class Status:
    """Whether the allocator is PyTorch's, and what has spilled. The last two are totals over all GPUs."""

    enabled: bool
    spilled_bytes: int
    peak_spilled_bytes: int
    moved_back_bytes: int
    host_bytes: int
    """Pinned, in use or cached."""
    host_limit_bytes: int


def enable(host_limit: int | float | str | None = None) -> None:
    """Replaces PyTorch's CUDA allocator. Call it before the first use of CUDA; a later call only changes the limit.

    `host_limit` bounds the pinned host memory: bytes, or text such as "32GiB". The default is three quarters of what
    the machine and the container have available. This neither imports torch nor starts CUDA.
    """
    global _is_awaiting_torch
    wanted_bytes = None if host_limit is None else parse_bytes(host_limit)
    if reason := obstacles.known_without_torch():
        obstacles.warn_once(reason)
        return
    _core.spill_set_host_limit(wanted_bytes)
    if wanted_bytes is not None and (limit_bytes := _core.spill_host_limit()) < wanted_bytes:
        _warn(f"host_limit is {format_bytes(wanted_bytes)}, but only {format_bytes(limit_bytes)} can be had")
    if not (_is_installed or _is_awaiting_torch):
        _is_awaiting_torch = True
        after_import("torch", _install)


def status(device_index: int = 0) -> Status:
    """The peak and the total are reset along with those of `torch.cuda.memory_stats`."""
    if EXTENSION_FAILURE:
        return Status(False, 0, 0, 0, 0, 0)
    statistics = _core.spill_memory_stats(device_index)
    spilled = statistics["spilled_bytes"]["all"]
    return Status(
        enabled=_is_installed,
        spilled_bytes=spilled["current"],
        peak_spilled_bytes=spilled["peak"],
        moved_back_bytes=statistics["moved_back_bytes"],
        host_bytes=_core.spill_host_bytes(),
        host_limit_bytes=_core.spill_host_limit(),
    )


def is_enabled() -> bool:
    return _is_installed


def make_room(free_bytes: int, device_index: int = 0) -> None:
    """Frees the card for code with an allocator of its own: empties the cache and, if enabled, spills tensors."""
    import torch

    if _is_installed:
        _core.spill_move_out(device_index, free_bytes)
    else:
        torch.cuda.empty_cache()


def _warn(message: str) -> None:
    warnings.warn(f"Headrace: {message}.", HeadraceWarning, stacklevel=3)


def _install() -> None:
    global _is_awaiting_torch, _is_installed
    import torch

    _is_awaiting_torch = False
    if torch.version.hip:
        # Whether a release can spill shows only in a trial, and an allocator cannot be taken back.
        try:
            _core.spill_open_driver(0)
        except DeviceError as error:
            _warn(f"spilling is off. {str(error).rstrip('.')}")
            return
    elif not torch.version.cuda:
        _warn(f"spilling is off, because it needs a CUDA or ROCm build of PyTorch and this is {torch.__version__}")
        return
    native: Any = torch._C
    callbacks = _core.spill_callbacks()
    allocator = native._cuda_customAllocator(callbacks.pop("allocate"), callbacks.pop("free"))
    for setter, address in callbacks.items():
        getattr(allocator, setter)(address)
    try:
        native._cuda_changeCurrentAllocator(allocator)
    except RuntimeError:
        raise DeviceError(
            "Spilling cannot be enabled once PyTorch has started CUDA or has been given another allocator. Call "
            "headrace.spill.enable() at the top of the program, or start the program with `headrace run`."
        ) from None
    _is_installed = True
    _forget_named_backend()
    _replace_statistics(native)
    if not (_core.spill_support_cudnn_benchmark() or torch.version.hip):
        _warn(f"with PyTorch {torch.__version__}, spilling needs torch.backends.cudnn.benchmark = False")
    after_import("torch._inductor.config", _avoid_graph_trees)


def _forget_named_backend() -> None:
    """PyTorch reads these again at a later allocation, and fails if they name another allocator than the one in use."""
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        if name in os.environ:
            os.environ[name] = re.sub(r"backend\s*:[^,]*,?", "", os.environ[name]).strip(", ")


def _replace_statistics(native: Any) -> None:
    """A pluggable allocator has no callbacks for these. Patched in torch._C, so that earlier imports work too."""
    replacements: dict[str, Callable[..., object]] = {
        "_cuda_memoryStats": _core.spill_memory_stats,
        "_cuda_resetPeakMemoryStats": _core.spill_reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": _core.spill_reset_totals,
        "_cuda_getMemoryFraction": _core.spill_memory_fraction,
        "_accelerator_getDeviceStats": _core.spill_memory_stats,
        "_accelerator_resetPeakStats": _core.spill_reset_peaks,
        "_accelerator_resetAccumulatedStats": _core.spill_reset_totals,
    }
    release_cache = native._cuda_emptyCache

    def empty_cache() -> None:
        release_cache()
        _core.spill_rebalance()

    replacements |= {"_cuda_emptyCache": empty_cache, "_accelerator_emptyCache": empty_cache}
    for name, function in replacements.items():
        setattr(native, name, function)
    native._accelerator_isAllocatorInitialized = sys.modules["torch.cuda"].is_initialized


def _avoid_graph_trees() -> None:
    """torch.compile's trees of CUDA graphs need checkpoints of the allocator's state. Its plain graphs do not."""
    sys.modules["torch._inductor.config"].triton.cudagraph_trees = False
