"""The table that `headrace demo` prints."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from headrace.api import plain, report, restore, vulkan_device_of
from headrace.cli.output import print_table
from headrace.cli.painter import Painter
from headrace.errors import OutOfMemoryError
from headrace.measure import PeakMemory, relative_error, timed

_HEADING = ("", "size", "plain", "Headrace", "speed-up", "plain memory", "Headrace memory", "difference")
_WEIGHT_FACTOR = 0.9
_LEAST_DECODED_SIDE = 512  # Below this, kernels' scratch is much of the memory, and splitting saves little.


def _row(label: str, result: torch.Tensor, reference: torch.Tensor, sides: Sequence[tuple[float, int]]) -> list[str]:
    """`sides` holds the seconds and bytes of plain, then of Headrace."""
    (plain_seconds, plain_bytes), (seconds, held_bytes) = sides
    return [
        label,
        f"{result.shape[-1]}x{result.shape[-2]}",
        f"{plain_seconds:.2f} s",
        f"{seconds:.2f} s",
        f"{plain_seconds / seconds:.2f}x",
        f"{plain_bytes / 2**20:.0f} MiB",
        f"{held_bytes / 2**20:.0f} MiB",
        f"{relative_error(result, reference):.1e}",
    ]


class _HalfNoise(torch.overrides.TorchFunctionMode):
    """Draws float32 noise as float16, since one seed gives other numbers in each type."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_noise = function is torch.randn and kwargs.get("dtype") == torch.float32
        result = function(*args, **(kwargs | {"dtype": torch.float16} if is_noise else kwargs))
        return result.float() if is_noise else result


@contextlib.contextmanager
def _plain(painter: Painter) -> Iterator[Painter]:
    """Beside Vulkan, PyTorch has only the CPU, where float16 is many times slower than float32."""
    twin = copy.copy(painter)
    if is_widened := painter.engine.type == "vulkan":
        twin.pipe = copy.deepcopy(painter.pipe).to(torch.float32)
    with plain(twin.pipe), _HalfNoise() if is_widened else contextlib.nullcontext():
        yield twin


def _compare(painter: Painter, size: tuple[int, int] | None, label: str) -> tuple[torch.Tensor, list[str]]:
    """Draws once each way, with no warm-up. Headrace goes first, so it pays for what both share."""
    with PeakMemory(painter.device, vulkan=vulkan_device_of(painter.pipe)) as memory:
        picture, seconds = timed(lambda: painter.paint(size, f"{label}, Headrace"), painter.device)
    with _plain(painter) as twin, PeakMemory(painter.device, arena=False) as plain_memory:
        reference, plain_seconds = timed(lambda: twin.paint(size, f"{label}, plain"), painter.device)
    return picture, _row(label, picture, reference, [(plain_seconds, plain_memory.bytes), (seconds, memory.bytes)])


def _change_weights(painter: Painter) -> None:
    """Edits the denoiser through `.data`, as merging a LoRA does: no pointer or version changes."""
    denoiser = getattr(painter.pipe, "unet", None) or painter.pipe.transformer
    for parameter in denoiser.parameters():
        if parameter.dim() == 2:
            parameter.data.mul_(_WEIGHT_FACTOR)


@torch.no_grad()
def _decode_in_quarter(painter: Painter, width: int, height: int) -> list[str]:
    """Decodes seeded latents under a budget of a quarter of what plain takes. Leaves only the VAE accelerated."""
    vae, device = restore(painter.pipe).vae, painter.device
    if device.type == "cpu":
        vae.float()
    sides = [max(side, _LEAST_DECODED_SIDE) // painter.pipe.vae_scale_factor for side in (height, width)]
    latents = torch.randn(1, vae.config.latent_channels, *sides, generator=torch.Generator().manual_seed(0))
    latents = latents.to(device, vae.dtype)
    with PeakMemory(device, arena=False) as memory:
        reference, plain_seconds = timed(lambda: vae.decode(latents).sample, device)
    # Only on a GPU does a budget include the weights.
    weight_bytes = sum(weight.nbytes for weight in vae.parameters()) if painter.engine.type != "cpu" else 0
    painter.accelerate(vae, memory_budget=max(memory.bytes // 4, 1) + weight_bytes)
    picture, seconds = timed(lambda: vae.decode(latents).sample, device)
    measured = [(plain_seconds, memory.bytes), (seconds, report(vae).peak_bytes - weight_bytes)]
    return _row("decode in 1/4 memory", picture, reference, measured)


def compare_with_plain(painter: Painter, size: tuple[int, int] | None, out: Path) -> None:
    first, first_row = _compare(painter, size, "first picture")
    painter.save(first, out)
    height, width = first.shape[1:]
    # Not multiples of 64 at the usual sizes, so the UNet's levels do not halve evenly.
    _, new_size_row = _compare(painter, (width + 72, max(height - 56, 8)), "new size")
    _change_weights(painter)
    changed, changed_row = _compare(painter, size, "changed weights")
    rows = [first_row, new_size_row, changed_row]
    print()
    try:
        rows.append(_decode_in_quarter(painter, width, height))
    except OutOfMemoryError as error:
        print(f"This VAE cannot decode in a quarter of plain's memory. {error}\n")
    print_table([_HEADING, *rows])
    print(
        "\nEach time is one whole picture, or one decode split into strips, with no warm-up.\n"
        "Memory is on top of the weights.\n"
        "Difference is the relative L2 error against plain; "
        f"changing the weights moved the picture by {relative_error(changed, first):.1e}."
    )
