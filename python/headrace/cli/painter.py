"""A loaded text-to-image pipeline with its settings, as `image` and `demo` use it."""

import argparse
import io
from pathlib import Path
from typing import Any

import torch

import headrace
from headrace import Error
from headrace.cli import models
from headrace.cli.arguments import PICTURE_FORMATS
from headrace.cli.output import write_atomically
from headrace.devices import require_device


def _load(model: models.Model, device: torch.device) -> Any:
    import diffusers
    import transformers

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    try:
        pipe = diffusers.DiffusionPipeline.from_pretrained(
            model.folder,
            variant="fp16" if any(model.folder.glob("*/*.fp16*")) else None,
            dtype=torch.float16 if device.type == "cuda" else torch.float32,
        )
        return pipe.to(device)
    except Exception as error:  # A damaged file can fail in any of several libraries.
        raise Error(f"cannot load {model.name}: {models.summary(error)}") from error


class Painter:
    """Draws the prompt in `options`, through Headrace."""

    def __init__(self, options: argparse.Namespace) -> None:
        default_device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.device = require_device(options.device) if options.device else default_device
        self.model = models.find(options.model)
        self.pipe = headrace.accelerate(_load(self.model, self.device))
        self.steps: int = options.steps or self.model.steps
        self._prompt: str = options.prompt
        self._seed: int = options.seed
        self._guidance = self.model.guidance if options.guidance is None else options.guidance

    def paint(self, size: tuple[int, int] | None, label: str) -> torch.Tensor:
        """Returns [3, height, width] in [0, 1], at the model's own size unless told another."""
        width, height = size or (None, None)
        self.pipe.set_progress_bar_config(desc=label, leave=False)
        try:
            pictures: torch.Tensor = self.pipe(
                self._prompt,
                width=width,
                height=height,
                num_inference_steps=self.steps,
                generator=torch.Generator().manual_seed(self._seed),
                output_type="pt",
                **({} if self._guidance is None else {"guidance_scale": self._guidance}),
            ).images
        except Exception as error:  # Too little memory, a size it refuses, or not a text-to-image model.
            raise Error(f"{self.model.name} cannot make this picture: {models.summary(error)}") from error
        if not pictures.isfinite().all():
            raise Error(f"{self.model.name} overflowed; lower --guidance, or use --device cpu for float32")
        return pictures[0]

    def save(self, picture: torch.Tensor, path: Path) -> None:
        """Writes the picture and says where it is."""
        from PIL import Image

        pixels = (picture.float() * 255).round().byte().permute(1, 2, 0).cpu().numpy()
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, PICTURE_FORMATS[path.suffix.lower()], quality=95)
        write_atomically(path, encoded.getvalue())
        report = headrace.report(self.pipe)
        engine = f"Headrace on {report.backend}" if report.calls else f"plain PyTorch on {self.device}"
        height, width = picture.shape[1:]
        print(
            f"Wrote {path} ({width}x{height}, {self.steps} steps, seed {self._seed}) with {self.model.name}, {engine}"
        )
