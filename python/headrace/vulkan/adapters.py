"""Finds Vulkan devices without opening them, and without PyTorch."""

from headrace import _core
from headrace.errors import DeviceError

AMD, INTEL = 0x1002, 0x8086


def best_gpu() -> str | None:
    """Never a software rasteriser, which is far slower than the CPU back end."""
    try:
        return next((it.name for it in _core.list_vulkan_devices() if it.kind != "software" and not it.obstacle), None)
    except DeviceError:
        return None


def same_card(hardware: str, vendor: int, pci_address: str, memory_bytes: int) -> str:
    """The Vulkan name of a card that another API has described. Without a PCI address, the likest of its maker's."""
    cards = [it for it in _core.list_vulkan_devices() if it.vendor == vendor]
    if pci_address:
        cards = [it for it in cards if it.pci_address == pci_address] or [it for it in cards if not it.pci_address]
    if not cards:
        raise DeviceError(
            f"Headrace runs {hardware} through Vulkan, and no Vulkan driver offers that card. Install one; on Debian "
            "or Ubuntu: sudo apt-get install libvulkan1 mesa-vulkan-drivers."
        )
    return min(cards, key=lambda it: (bool(it.obstacle), abs(it.memory_bytes - memory_bytes))).name
