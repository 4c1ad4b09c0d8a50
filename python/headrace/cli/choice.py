"""The device that a command uses when it is not told one."""

from headrace import DeviceError, _core
from headrace.vulkan import adapters


def best_device(has_cuda: bool) -> str:
    """An NVIDIA GPU through CUDA, else any GPU through Vulkan, else the CPU."""
    return "cuda" if has_cuda else adapters.best_gpu() or "cpu"


def best_device_without_torch() -> str:
    try:
        _core.open_device("cuda")
    except DeviceError:
        return best_device(has_cuda=False)
    return best_device(has_cuda=True)
