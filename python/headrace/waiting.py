"""Tensors that a call keeps from one plan for a later one, such as skip connections around a fallback op.

They are PyTorch's, but they count against a budget, so the plans between them get less room.
"""

import bisect
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef


@dataclass(frozen=True)
class _Made:
    storage: StorageWeakRef
    device: torch.device
    size_bytes: int


class _ThreadState(threading.local):
    made: dict[int, _Made] | None = None
    """By address. None unless a call under a limit is running."""


_thread = _ThreadState()


def start_counting() -> None:
    _thread.made = {}


def stop_counting() -> None:
    _thread.made = None


def _storages(tensors: Iterable[torch.Tensor]) -> dict[int, torch.UntypedStorage]:
    ordinary = (it for it in tensors if type(it) in (torch.Tensor, torch.nn.Parameter) and it.layout == torch.strided)
    return {storage.data_ptr(): storage for storage in (it.untyped_storage() for it in ordinary)}


def note(results: Iterable[torch.Tensor], operands: Iterable[torch.Tensor] = ()) -> None:
    """A result that views an operand is no new memory."""
    if (made := _thread.made) is None:
        return
    viewed = _storages(operands)
    for address, storage in _storages(results).items():
        if address not in viewed:
            made[address] = _Made(StorageWeakRef(storage), storage.device, storage.nbytes())


def bytes_beside(inputs: Sequence[int], device: torch.device) -> int:
    """Of those that still exist, but for the inputs at these addresses, which the plan itself allows for."""
    if not (made := _thread.made):
        return 0
    _thread.made = made = {address: it for address, it in made.items() if not it.storage.expired()}
    ordered = sorted(inputs)
    return sum(
        it.size_bytes
        for address, it in made.items()
        if it.device == device
        and bisect.bisect_left(ordered, address) == bisect.bisect_left(ordered, address + it.size_bytes)
    )
