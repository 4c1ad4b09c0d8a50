"""Makes a large card a small one, and counts its memory as the driver does."""

import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

import headrace
from headrace import Error

T = TypeVar("T")
MIB = 2**20
# The driver counts some memory as free that it will not give to anyone.
_MOST_WITHHELD_BYTES = 64 * MIB


def used_mib(device: torch.device) -> float:
    """Memory in use as the driver or the kernel counts it, so including every allocator's cache."""
    if device.type == "cpu":
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return resident_pages * os.sysconf("SC_PAGE_SIZE") / MIB
    torch.cuda.synchronize(device)
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return (total_bytes - free_bytes) / MIB


def _settled_mib(device: torch.device) -> float:
    gc.collect()
    torch.cuda.empty_cache()
    return used_mib(device)


@contextmanager
def card_with_only(free_bytes: int, device: torch.device) -> Iterator[None]:
    """Takes the rest as another program would, by a plain allocation that no allocator of PyTorch's knows of."""
    if device.type != "cuda":
        yield
        return
    _settled_mib(device)
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    # The driver rounds up to 2 MiB.
    excess_bytes = (torch.cuda.mem_get_info(device)[0] - free_bytes) // (2 * MIB) * (2 * MIB)
    sizes = range(excess_bytes, max(excess_bytes - _MOST_WITHHELD_BYTES, 0), -2 * MIB)
    if all(driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size_bytes)) for size_bytes in sizes):
        raise Error(f"could not fill the card so as to leave {free_bytes // MIB} MiB free")
    try:
        yield
    finally:
        driver.cuMemFree_v2(address)


@contextmanager
def accelerated_within(
    build: Callable[[], T], check: Callable[[T], object], budget_bytes: int, device: torch.device, slack_bytes: int = 0
) -> Iterator[tuple[T, Callable[[], float]]]:
    """A model or pipeline under a budget, on a card with no more than that and the slack for it.

    `check` sees it before the card is filled, since comparing results takes memory. Also gives a function that tells
    how many MiB it holds.
    """
    empty_mib = _settled_mib(device)
    target = headrace.accelerate(build(), device=device, memory_budget=budget_bytes)
    check(target)
    loaded_mib = _settled_mib(device) - empty_mib
    with card_with_only(budget_bytes + slack_bytes - int(loaded_mib * MIB), device):
        start_mib = used_mib(device) - loaded_mib
        yield target, lambda: used_mib(device) - start_mib
