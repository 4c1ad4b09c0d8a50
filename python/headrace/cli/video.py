"""Make a video from a prompt, or from a prompt and a first frame."""

import argparse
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
    arguments.add_budget_option(parser)


def _read_picture(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as picture:
            return (ImageOps.exif_transpose(picture) or picture).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise Error(f"cannot read {path} as a picture: {models.summary(error)}") from error


def run(options: argparse.Namespace) -> None:
    prepare_libraries("video")
    picture = _read_picture(options.image) if options.image else None
    from headrace.cli.filmer import Filmer

    sampler = Filmer(options, picture)
    clip = sampler.film(options.size, options.frames)
    frames, _, height, width = clip.shape
    write_atomically(options.out, sampler.encode(clip, options.fps))
    sampler.announce(options.out, f"{width}x{height}, {frames} frames at {options.fps} a second")
