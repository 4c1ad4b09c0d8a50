"""A loaded, accelerated pipeline with a command's settings: what making a picture and making a video share."""

import argparse
import inspect
import warnings
from pathlib import Path
from typing import Any

import torch

import headrace
from headrace import Error
from headrace.cli import models
from headrace.cli.choice import best_device
from headrace.devices import require_device


def _load(model: models.Model, pipeline_class: str, dtype: torch.dtype) -> Any:
    import diffusers
    import transformers

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    # Older releases ignore the new name, and the old one works until 1.0.
    dtype_name = "torch_dtype" if diffusers.__version__.startswith("0.") else "dtype"
    variant = "fp16" if any(model.folder.glob("*/*.fp16*")) else None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch_dtype` is deprecated")
            load = getattr(diffusers, pipeline_class).from_pretrained
            return load(model.folder, variant=variant, **{dtype_name: dtype})
    except Exception as error:  # A damaged file can fail in any of several libraries.
        raise Error(f"cannot load {model.name}: {models.summary(error)}") from error


def _makes_videos(model: models.Model) -> bool | None:
    """None if that cannot be told. Loading then names what is wrong with the files."""
    import diffusers

    try:
        pipeline = getattr(diffusers, diffusers.DiffusionPipeline.load_config(model.folder)["_class_name"])
    except Exception:
        return None
    return "num_frames" in inspect.signature(pipeline.__call__).parameters


class Sampler:
    """Samples the prompt in `options`, through Headrace."""

    makes_videos = False

    def __init__(
        self, options: argparse.Namespace, gpu_dtype: torch.dtype, pipeline_class: str = "DiffusionPipeline"
    ) -> None:
        has_cuda = torch.cuda.is_available() and not torch.version.hip
        self.engine = require_device(options.device or best_device(has_cuda))
        self.device = torch.device("cpu") if self.engine.type == "vulkan" else self.engine
        """Where the tensors are."""
        self.model = models.find(options.model)
        if (is_for_videos := _makes_videos(self.model)) and not self.makes_videos:
            raise Error(f"{self.model.name} is a video model; `headrace video` runs it")
        if is_for_videos is False and self.makes_videos:
            raise Error(f"{self.model.name} is not a video model; name one such as {models.WAN}")
        dtype = torch.float32 if self.engine.type == "cpu" else gpu_dtype
        self.pipe = self.accelerate(_load(self.model, pipeline_class, dtype), getattr(options, "memory_budget", None))
        self.shows_progress = True
        self.set_work(
            options.prompt, options.seed, options.steps, options.guidance, getattr(options, "negative_prompt", None)
        )

    def set_work(
        self, prompt: str, seed: int, steps: int | None, guidance: float | None, negative_prompt: str | None = None
    ) -> None:
        self.steps = steps or self.model.steps
        self._prompt, self._negative_prompt, self._seed = prompt, negative_prompt, seed
        self._guidance = self.model.guidance if guidance is None else guidance

    def accelerate(self, target: Any, memory_budget: int | None = None) -> Any:
        """It is `accelerate` that moves the weights, so those that do not fit the GPU can wait on the host."""
        device = None if self.engine.type == "cpu" else self.engine
        try:
            return headrace.accelerate(target, device=device, memory_budget=memory_budget)
        except torch.OutOfMemoryError as error:
            raise Error(f"cannot load {self.model.name}: {models.summary(error)}") from error

    def sample(self, what: str, label: str, **settings: Any) -> torch.Tensor:
        """Returns the first result, in [0, 1]. Settings that are None are left to the pipeline."""
        self.pipe.set_progress_bar_config(desc=label, leave=False, disable=not self.shows_progress)
        settings |= {"guidance_scale": self._guidance, "negative_prompt": self._negative_prompt}
        try:
            results: torch.Tensor = self.pipe(
                prompt=self._prompt,
                num_inference_steps=self.steps,
                generator=torch.Generator().manual_seed(self._seed),
                output_type="pt",
                **{name: value for name, value in settings.items() if value is not None},
            )[0]
        except Exception as error:  # Too little memory, a size it refuses, or a model for another job.
            raise Error(f"{self.model.name} cannot make this {what}: {models.summary(error)}") from error
        if not results.isfinite().all():
            raise Error(f"{self.model.name} overflowed; lower --guidance, or use --device cpu for float32")
        return results[0]

    def announce(self, path: Path, size: str) -> None:
        report = headrace.report(self.pipe)
        engine = f"Headrace on {report.backend}" if report.calls else f"plain PyTorch on {self.device}"
        print(f"Wrote {path} ({size}, {self.steps} steps, seed {self._seed}) with {self.model.name}, {engine}")


def pixels_of(picture: torch.Tensor) -> Any:
    """[3, height, width] in [0, 1] -> a NumPy array of bytes, [height, width, 3]."""
    return (picture.float() * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
