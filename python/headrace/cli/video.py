"""Make a video from a prompt, or from a prompt and a first frame."""

import argparse
import inspect
from pathlib import Path
from typing import Any

from headrace import Error
from headrace.cli import arguments, models
from headrace.cli.libraries import prepare_libraries
from headrace.cli.output import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", type=arguments.prompt, help="what to show")
    add("--image", type=arguments.input_file, metavar="FILE", help="a picture to start from")
    add("--model", default=models.WAN, metavar="ID_OR_FOLDER", help=f"a hub id or a folder (default: {models.WAN})")
    add("--size", type=arguments.size, metavar="WxH", help="multiples of 32 for Wan 2.2 (default: the model's)")
    add("--frames", type=arguments.whole_number(1, 4001), help="1 more than a multiple of 4 (default: the model's)")
    add("--fps", type=arguments.whole_number(1, 240), default=24, help="frames a second (default: 24)")
    add("-o", "--out", type=arguments.video_file, default="headrace.mp4", help="default: headrace.mp4")
    arguments.add_sampling_options(parser)


def _read_picture(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as picture:
            return (ImageOps.exif_transpose(picture) or picture).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise Error(f"cannot read {path} as a picture: {models.summary(error)}") from error


def _require_fit(pipe: Any, name: str, size: tuple[int, int] | None, frames: int | None) -> None:
    """Wan's pipelines would round these down, and make another video than was asked for."""
    if "num_frames" not in inspect.signature(pipe.__call__).parameters:
        raise Error(f"{name} is not a video model; name one such as {models.WAN}")
    chunk = getattr(pipe, "vae_scale_factor_temporal", 1)
    if frames and (extra := (frames - 1) % chunk):
        raise Error(f"{name} makes 1 more than a multiple of {chunk} frames; try --frames {frames - extra}")
    denoiser = getattr(pipe, "transformer", None)
    patch = getattr(getattr(denoiser, "config", None), "patch_size", None)
    step = getattr(pipe, "vae_scale_factor_spatial", 1) * (patch[-1] if isinstance(patch, list | tuple) else 1)
    if size and any(side % step for side in size):
        width, height = (max(side - side % step, step) for side in size)
        raise Error(f"{name} needs sides that are multiples of {step}; try --size {width}x{height}")


def run(options: argparse.Namespace) -> None:
    prepare_libraries("video")
    picture = _read_picture(options.image) if options.image else None
    import torch

    from headrace.cli.mp4 import encode_mp4
    from headrace.cli.sampler import Sampler, pixels_of

    sampler = Sampler(options, torch.bfloat16, "DiffusionPipeline" if picture is None else "WanImageToVideoPipeline")
    size, frames = options.size or sampler.model.size, options.frames or sampler.model.frames
    _require_fit(sampler.pipe, sampler.model.name, size, frames)
    width, height = size or (None, None)
    clip = sampler.sample("video", "Filming", image=picture, width=width, height=height, num_frames=frames)
    frames, _, height, width = clip.shape
    write_atomically(options.out, encode_mp4(map(pixels_of, clip), (width, height), options.fps))
    sampler.announce(options.out, f"{width}x{height}, {frames} frames at {options.fps} a second")
