"""The bridge between PyTorch's devices and the engine's."""

import torch

from headrace import _core
from headrace.errors import DeviceError, OutOfMemoryError


class TorchOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Also PyTorch's error, since hosts catch that one to fall back to tiles or smaller batches."""


def indexed(device: torch.device | str | int) -> torch.device:
    """The device as a tensor on it reports it: "cuda" gets the current index, and "cpu" has none."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


def open_device(device: torch.device) -> _core.Device:
    """Raises DeviceError, with the remedy, if the engine cannot run there."""
    if device.type == "cuda" and torch.version.hip:
        raise DeviceError("Headrace has no back end for AMD GPUs under ROCm. Run the model plain, or on the CPU.")
    return _core.open_device(str(device))


def require_device(name: torch.device | str) -> torch.device:
    """The device that a user asked for by name, once both PyTorch and the engine are known to have it."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise DeviceError(f'Headrace has no device {name!r}. Use "cpu", "cuda" or "cuda:N".') from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        remedy = "Check the NVIDIA driver with nvidia-smi" if torch.version.cuda else "Install a CUDA build of PyTorch"
        raise DeviceError(
            f'device="{device}" was asked for, but PyTorch {torch.__version__} sees {count} CUDA devices. '
            f'{remedy}, or use device="cpu".'
        )
    device = indexed(device)
    open_device(device)
    return device


def current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0
