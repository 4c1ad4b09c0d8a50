"""The working memory that a forward pass keeps until its backward pass, and its part in a budget."""

import threading
import weakref
from collections.abc import Sequence

import torch

from headrace import devices
from headrace.budget import Budget, Tenancy
from headrace.sizes import format_bytes

ALIGNMENT_BYTES = 256


def allocate(size_bytes: int, device: torch.device) -> torch.Tensor:
    # The CPU's allocator aligns to less than the plan's buffers are.
    if device.type != "cpu":
        return torch.empty(size_bytes, dtype=torch.uint8, device=device)
    block = torch.empty(size_bytes + ALIGNMENT_BYTES, dtype=torch.uint8, device=device)
    return block[-block.data_ptr() % ALIGNMENT_BYTES :][:size_bytes]


class Lease:
    """It is PyTorch's memory, so the optimizer can have it once the backward pass ends."""

    def __init__(self, memory: torch.Tensor) -> None:
        self.memory: torch.Tensor | None = memory
        self.is_waiting = False
        """For its backward pass. A budget may then take the memory, and the forward pass has to run again."""

    def resume(self) -> bool:
        """False if the memory was taken."""
        with _lock:
            self.is_waiting = False
            return self.memory is not None


_lock = threading.Lock()
_leases: weakref.WeakKeyDictionary[Budget, list[weakref.ref[Lease]]] = weakref.WeakKeyDictionary()


def _living(budget: Budget, device: torch.device) -> list[tuple[Lease, int]]:
    """The oldest first, with their bytes."""
    references = _leases[budget] = [it for it in _leases.get(budget, ()) if it() is not None]
    leases = filter(None, (reference() for reference in references))
    return [(it, it.memory.nbytes) for it in leases if it.memory is not None and it.memory.device == device]


def largest_bytes(tenancy: Tenancy | None, device: torch.device, inputs: Sequence[int]) -> int | None:
    """What a budget leaves for one lease, beside the weights at these addresses."""
    if tenancy is None or tenancy.budget.limit_bytes is None:
        return None
    with _lock:
        return tenancy.tenant(device).room_beside(inputs) + sum(size for _, size in _living(tenancy.budget, device))


def take(size_bytes: int, tenancy: Tenancy | None, device: torch.device, inputs: Sequence[int]) -> Lease:
    """Under a budget, older leases give way first, and then the arena and idle models."""
    if tenancy is None or tenancy.budget.limit_bytes is None:
        return Lease(allocate(size_bytes, device))
    tenant = tenancy.tenant(device)
    with _lock:
        for older, _ in _living(tenancy.budget, device):
            if older.is_waiting and tenant.room_beside(inputs) < size_bytes:
                older.memory = None
        if (room_bytes := tenant.room_beside(inputs)) < size_bytes:
            raise devices.TorchOutOfMemoryError(
                f"This training step needs {format_bytes(size_bytes)} of working memory, but beside the passes that "
                f"are running, memory_budget leaves {format_bytes(max(room_bytes, 0))}. Raise memory_budget."
            )
        tenant.add_waiting_bytes(size_bytes)
        try:
            tenant.make_room_for(inputs)
            memory = allocate(size_bytes, device)
        except BaseException:
            tenant.add_waiting_bytes(-size_bytes)
            raise
        weakref.finalize(memory, tenant.add_waiting_bytes, -size_bytes)
        lease = Lease(memory)
        _leases[tenancy.budget].append(weakref.ref(lease))
        return lease
