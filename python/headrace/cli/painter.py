"""A loaded text-to-image pipeline with its settings, as `image`, `demo` and `batch` use it."""

import argparse
import io
from pathlib import Path

import torch

from headrace.cli.arguments import PICTURE_FORMATS
from headrace.cli.output import write_atomically
from headrace.cli.sampler import Sampler, pixels_of


class Painter(Sampler):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options, torch.float16)

    def paint(self, size: tuple[int, int] | None, label: str) -> torch.Tensor:
        """Returns [3, height, width] in [0, 1], at the model's own size unless told another."""
        width, height = size or (None, None)
        return self.sample("picture", label, width=width, height=height)

    def encode(self, picture: torch.Tensor, suffix: str) -> bytes:
        from PIL import Image

        encoded = io.BytesIO()
        Image.fromarray(pixels_of(picture)).save(encoded, PICTURE_FORMATS[suffix.lower()], quality=95)
        return encoded.getvalue()

    def save(self, picture: torch.Tensor, path: Path) -> None:
        """Writes the picture and says where it is."""
        write_atomically(path, self.encode(picture, path.suffix))
        self.announce(path, f"{picture.shape[2]}x{picture.shape[1]}")
