"""The bridge between PyTorch's devices and the engine's."""

import torch

from headrace import _core
from headrace.errors import DeviceError, OutOfMemoryError
from headrace.vulkan import adapters


class TorchOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Also PyTorch's error, since hosts catch that one to fall back to tiles or smaller batches."""


def indexed(device: torch.device | str | int) -> torch.device:
    """The device as a tensor on it reports it: "cuda" gets the current index, and "cpu" has none."""
    device = torch.device(device)
    if device.type in ("cuda", "xpu") and device.index is None:
        return torch.device(device.type, torch.get_device_module(device).current_device())
    if device.type == "vulkan":
        return torch.device("vulkan", device.index or 0)
    return torch.device("cpu") if device.type == "cpu" else device


def is_foreign(device: torch.device) -> bool:
    """A GPU that the engine reaches only through Vulkan. ROCm's PyTorch calls AMD's "cuda"."""
    return device.type == "xpu" or (device.type == "cuda" and bool(torch.version.hip))


def engine_for(device: torch.device) -> torch.device:
    """Where the engine runs a model whose tensors are on this device, unless it is told otherwise."""
    if not is_foreign(device):
        return device
    card = torch.get_device_module(device).get_device_properties(device)
    has_address = hasattr(card, "pci_bus_id")
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}" if has_address else ""
    vendor = adapters.INTEL if device.type == "xpu" else adapters.AMD
    return torch.device(adapters.same_card(card.name, vendor, address, card.total_memory))


def open_device(device: torch.device) -> _core.Device:
    """Raises DeviceError, with the remedy, if the engine cannot run there."""
    if is_foreign(device):
        raise DeviceError("On AMD and Intel GPUs, Headrace runs only models that are given to headrace.accelerate.")
    return _core.open_device(str(device))


def require_device(name: torch.device | str) -> torch.device:
    """The device that a user asked for by name, once both PyTorch and the engine are known to have it."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise DeviceError(f'Headrace has no device {name!r}. Use "cpu", "cuda[:N]" or "vulkan[:N]".') from None
    if device.type == "xpu" and not torch.xpu.is_available():
        raise DeviceError(f'PyTorch {torch.__version__} sees no XPU device. For an Intel GPU, use device="vulkan".')
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        remedy = "Check the NVIDIA driver with nvidia-smi" if torch.version.cuda else "Install a CUDA build of PyTorch"
        raise DeviceError(
            f'device="{device}" was asked for, but PyTorch {torch.__version__} sees {count} CUDA devices. '
            f'{remedy}, or use device="cpu".'
        )
    device = indexed(device)
    open_device(engine_for(device))
    return device


def current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0
