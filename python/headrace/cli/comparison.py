"""The table that `headrace demo` prints."""

from pathlib import Path

import torch

from headrace.api import plain
from headrace.cli.output import print_table
from headrace.cli.painter import Painter
from headrace.measure import PeakMemory, relative_error, timed

_HEADING = ("", "size", "plain", "Headrace", "speed-up", "plain memory", "Headrace memory", "difference")
_WEIGHT_FACTOR = 0.9


def _compare(painter: Painter, size: tuple[int, int] | None, label: str) -> tuple[torch.Tensor, list[str]]:
    """Draws once each way, with no warm-up. Headrace goes first, so it pays for what both share."""
    with PeakMemory(painter.device) as memory:
        picture, seconds = timed(lambda: painter.paint(size, f"{label}, Headrace"), painter.device)
    with plain(painter.pipe), PeakMemory(painter.device, arena=False) as plain_memory:
        reference, plain_seconds = timed(lambda: painter.paint(size, f"{label}, plain"), painter.device)
    return picture, [
        label,
        f"{picture.shape[2]}x{picture.shape[1]}",
        f"{plain_seconds:.2f} s",
        f"{seconds:.2f} s",
        f"{plain_seconds / seconds:.2f}x",
        f"{plain_memory.bytes / 2**20:.0f} MiB",
        f"{memory.bytes / 2**20:.0f} MiB",
        f"{relative_error(picture, reference):.1e}",
    ]


def _change_weights(painter: Painter) -> None:
    """Edits the denoiser through `.data`, as merging a LoRA does: no pointer or version changes."""
    denoiser = getattr(painter.pipe, "unet", None) or painter.pipe.transformer
    for parameter in denoiser.parameters():
        if parameter.dim() == 2:
            parameter.data.mul_(_WEIGHT_FACTOR)


def compare_with_plain(painter: Painter, size: tuple[int, int] | None, out: Path) -> None:
    first, first_row = _compare(painter, size, "first picture")
    painter.save(first, out)
    height, width = first.shape[1:]
    # Not multiples of 64 at the usual sizes, so the UNet's levels do not halve evenly.
    _, new_size_row = _compare(painter, (width + 72, max(height - 56, 8)), "new size")
    _change_weights(painter)
    changed, changed_row = _compare(painter, size, "changed weights")
    print()
    print_table([_HEADING, first_row, new_size_row, changed_row])
    print(
        "\nEach time is one whole picture with no warm-up. Memory is on top of the weights.\n"
        "Difference is the relative L2 error against plain; "
        f"changing the weights moved the picture by {relative_error(changed, first):.1e}."
    )
