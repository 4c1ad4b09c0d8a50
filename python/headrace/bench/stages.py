"""Experiments with a long set-up, and how many of those the machine can do side by side."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from headrace.bench.experiments import Measurements

Measure = Callable[[], Measurements]

GIB = 2**30
# Tracing takes one core and the compiler's workers the rest.
_CORES_PER_SET_UP = 2
_HOST_BYTES_PER_SET_UP = 6 * GIB


@dataclass(frozen=True)
class Staged:
    """An experiment whose set-up may run beside others'. The measuring that it returns has the machine to itself."""

    set_up: Callable[[torch.device], Measure]
    held_bytes: int
    """Of the device's memory, at most, from the start of the set-up until the measuring is over."""
    measuring_bytes: int
    """And on top of that while measuring."""

    def __call__(self, device: torch.device) -> Measurements:
        return self.set_up(device)()


def _available_host_bytes() -> int:
    """What the machine has available, within the container's limit if there is one."""
    available_bytes = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    with contextlib.suppress(OSError, ValueError):
        return min(available_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available_bytes


@dataclass(frozen=True)
class Room:
    cores: int
    host_bytes: int
    device_bytes: int

    @classmethod
    def on(cls, device: str) -> "Room":
        host_bytes = _available_host_bytes()
        # Asking what is free on the card would give this process a context there, which the memory rows would count.
        device_bytes = torch.cuda.get_device_properties(0).total_memory if device == "cuda" else host_bytes
        return cls(len(os.sched_getaffinity(0)), host_bytes, device_bytes)

    def fits(self, experiments: Sequence[Staged]) -> bool:
        needed_bytes = sum(it.held_bytes for it in experiments) + max(it.measuring_bytes for it in experiments)
        most = min(self.cores // _CORES_PER_SET_UP, self.host_bytes // _HOST_BYTES_PER_SET_UP)
        return len(experiments) <= most and needed_bytes <= self.device_bytes
