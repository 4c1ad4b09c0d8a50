"""Time, memory and difference, measured in the same way for plain PyTorch and for Headrace."""

import contextlib
import ctypes
import gc
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from headrace import devices

T = TypeVar("T")
_GPUS = ("cuda", "xpu")


def timed(function: Callable[[], T], device: torch.device | str) -> tuple[T, float]:
    """The result, and the seconds until the device has finished."""

    def now() -> float:
        if torch.device(device).type in _GPUS:
            torch.get_device_module(device).synchronize(device)
        return time.perf_counter()

    start = now()
    result = function()
    return result, now() - start


class PeakMemory:
    """The most working memory held inside a `with` block, above what was held at its start.

    On CUDA that is PyTorch's allocations, and on the CPU the process's resident memory. The engine's arena counts in
    full, even if an earlier call made it; leave it out with `arena=False` when measuring plain PyTorch.
    """

    def __init__(self, device: torch.device | str, arena: bool = True, vulkan: torch.device | None = None) -> None:
        """`vulkan` is the device that has the arena, if the tensors' does not."""
        self._vulkan = vulkan
        self._device = devices.indexed(device)
        self._counts_arena = arena
        self._start = 0
        self.bytes = 0

    def __enter__(self) -> "PeakMemory":
        gc.collect()
        if self._device.type in _GPUS:
            torch.get_device_module(self._device).reset_peak_memory_stats(self._device)
            self._start = torch.get_device_module(self._device).memory_allocated(self._device)
            return self
        # Memory that malloc kept would be reused unseen. Writing 5 resets the kernel's high-water mark.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        self._start = _process_bytes("VmRSS") - (0 if self._vulkan else self._arena_bytes())
        return self

    def __exit__(self, *_error: object) -> None:
        if self._device.type in _GPUS:
            peak = torch.get_device_module(self._device).max_memory_allocated(self._device) + self._arena_bytes()
        else:
            peak = _process_bytes("VmHWM") + (self._arena_bytes() if self._vulkan else 0)
        self.bytes = max(peak - self._start, 0)

    def _arena_bytes(self) -> int:
        if not self._counts_arena or (devices.is_foreign(self._device) and not self._vulkan):
            return 0
        return devices.open_device(self._vulkan or self._device).arena_bytes()


def _process_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else 0


def arrays_in(result: object) -> Iterator[torch.Tensor]:
    """The tensors, arrays, pictures and numbers in a model's or a pipeline's result."""
    if isinstance(result, torch.Tensor):
        yield result.detach()
    elif hasattr(result, "__array_interface__"):
        yield torch.from_numpy(np.array(result))
    elif isinstance(result, int | float):
        yield torch.tensor(result, dtype=torch.float64)
    elif isinstance(result, Mapping):
        yield from arrays_in(list(result.values()))
    elif isinstance(result, list | tuple):
        for item in result:
            yield from arrays_in(item)
    elif hasattr(result, "__dict__") and not callable(result):
        yield from arrays_in(vars(result))


def relative_error(result: object, reference: object) -> float:
    """The largest relative L2 error of any array in the result. Infinite if the two differ in shape or finiteness."""
    ours, theirs = list(arrays_in(result)), list(arrays_in(reference))
    if [array.shape for array in ours] != [array.shape for array in theirs]:
        return math.inf
    worst = 0.0
    for our_array, their_array in zip(ours, theirs, strict=True):
        a, b = our_array.to(their_array.device, torch.float64), their_array.double()
        finite = b.isfinite()
        if not torch.equal(a.isfinite(), finite):
            return math.inf
        error, size = float((a - b).where(finite, 0).norm()), float(b.where(finite, 0).norm())
        worst = max(worst, error / size if size > 0 else error)
    return worst
