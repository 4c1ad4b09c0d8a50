"""A loaded video pipeline with its settings, as `video` and `batch` use it."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch

from headrace import Error
from headrace.cli.sampler import Sampler, pixels_of


class Filmer(Sampler):
    makes_videos = True

    def __init__(self, options: argparse.Namespace, first_frame: Any = None) -> None:
        super().__init__(
            options, torch.bfloat16, "DiffusionPipeline" if first_frame is None else "WanImageToVideoPipeline"
        )
        self._first_frame = first_frame

    def film(self, size: Sequence[int] | None, frames: int | None) -> torch.Tensor:
        """Returns [frames, 3, height, width] in [0, 1], at the model's own size and length unless told others."""
        size, frames = size or self.model.size, frames or self.model.frames
        self._require_fit(size, frames)
        width, height = size or (None, None)
        return self.sample("video", "Filming", image=self._first_frame, width=width, height=height, num_frames=frames)

    def encode(self, clip: torch.Tensor, frames_per_second: int) -> bytes:
        from headrace.cli.mp4 import encode_mp4

        return encode_mp4(map(pixels_of, clip), (clip.shape[3], clip.shape[2]), frames_per_second)

    def _require_fit(self, size: Sequence[int] | None, frames: int | None) -> None:
        """Wan's pipelines would round these down, and make another video than was asked for."""
        pipe, name = self.pipe, self.model.name
        chunk = getattr(pipe, "vae_scale_factor_temporal", 1)
        if frames and (extra := (frames - 1) % chunk):
            raise Error(f"{name} makes 1 more than a multiple of {chunk} frames; try --frames {frames - extra}")
        denoiser = getattr(pipe, "transformer", None)
        patch = getattr(getattr(denoiser, "config", None), "patch_size", None)
        step = getattr(pipe, "vae_scale_factor_spatial", 1) * (patch[-1] if isinstance(patch, list | tuple) else 1)
        if size and any(side % step for side in size):
            width, height = (max(side - side % step, step) for side in size)
            raise Error(f"{name} needs sides that are multiples of {step}; try --size {width}x{height}")
