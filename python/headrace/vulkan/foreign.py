"""Tensors on a GPU that PyTorch drives and the engine reaches only through Vulkan, as under ROCm and XPU.

Such a model's weights move to pinned host memory, which that GPU can address too. They remain tensors on their device,
so the model looks unchanged, and the card holds only the engine's copies.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from headrace.budget import movable_weights, move_weight

# PyTorch rounds each pinned allocation up to a power of two, so weights share slabs of such sizes.
_SLAB_BYTES = 256 << 20
_ALIGNMENT_BYTES = 256
_OWNER = "_headrace_slab"


def _storage_at(address: int, size_bytes: int, device: torch.device) -> torch.UntypedStorage:
    """It does not own the memory."""
    native: Any = torch._C
    storage: torch.UntypedStorage = native._construct_storage_from_data_pointer(address, device, size_bytes)
    return storage


def bytes_at(address: int, size_bytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device).set_(_storage_at(address, size_bytes, device))


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or hasattr(tensor.untyped_storage(), _OWNER)


def wait_for(device: torch.device) -> None:
    torch.get_device_module(device).current_stream(device).synchronize()


def _padded_bytes(weight: torch.Tensor) -> int:
    return -(-weight.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def move_to_host(model: torch.nn.Module, device: torch.device) -> bool:
    """True if any weight has moved."""
    weights = [it for it in movable_weights(model) if it.device == device and not is_on_host(it)]
    left_bytes = sum(map(_padded_bytes, weights))
    free_ends: list[torch.Tensor] = []
    for weight in sorted(weights, key=_padded_bytes, reverse=True):
        size_bytes = _padded_bytes(weight)
        index = next((i for i, end in enumerate(free_ends) if len(end) >= size_bytes), len(free_ends))
        if index == len(free_ends):
            slab_bytes = 1 << (max(size_bytes, min(left_bytes, _SLAB_BYTES)) - 1).bit_length()
            free_ends.append(torch.empty(slab_bytes, dtype=torch.uint8, device="cpu", pin_memory=True))
        storage = _storage_at(free_ends[index].data_ptr(), weight.nbytes, device)
        setattr(storage, _OWNER, free_ends[index])
        move_weight(weight, storage)
        free_ends[index] = free_ends[index][size_bytes:]
        left_bytes -= size_bytes
    if weights:
        wait_for(device)
        torch.get_device_module(device).empty_cache()
    return bool(weights)


def move_back(model: torch.nn.Module, device: torch.device) -> None:
    """Those that the card has no room for stay as they are, and still work."""
    weights = [it for it in movable_weights(model) if it.device == device and is_on_host(it)]
    slabs = [getattr(weight.untyped_storage(), _OWNER) for weight in weights]
    with contextlib.suppress(torch.OutOfMemoryError):
        for weight in weights:
            move_weight(weight, torch.UntypedStorage(weight.nbytes, device=device))
    if slabs:
        wait_for(device)  # The copies read them.


class Traffic:
    """Host memory in place of one run's inputs that are on the card, and of its outputs."""

    def __init__(
        self, device: torch.device, inputs: Sequence[int], loose: Sequence[tuple[int, int]], output_sizes: Sequence[int]
    ) -> None:
        wait_for(device)
        self._device = device
        self._inputs = {index: bytes_at(inputs[index], size_bytes, device).cpu() for index, size_bytes in loose}
        self._outputs = [torch.empty(size_bytes, dtype=torch.uint8, device="cpu") for size_bytes in output_sizes]
        self.inputs = list(inputs)
        for index, tensor in self._inputs.items():
            self.inputs[index] = tensor.data_ptr()
        self.outputs = [tensor.data_ptr() for tensor in self._outputs]

    def deliver(self, outputs: Sequence[int]) -> None:
        for address, tensor in zip(outputs, self._outputs, strict=True):
            bytes_at(address, len(tensor), self._device).copy_(tensor)
