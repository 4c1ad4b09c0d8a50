"""Make a picture from a prompt."""

import argparse

from headrace.cli import arguments, models
from headrace.cli.libraries import prepare_libraries


def add_picture_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        metavar="ID_OR_FOLDER",
        help=f"a hub id, a diffusers folder or '{models.EMBEDDED}' (default: {models.DEFAULT})",
    )
    add("--size", type=arguments.size, metavar="WxH", help="multiples of 8 (default: the model's)")
    add("--steps", type=arguments.whole_number(1, 999), help="denoising steps (default: the model's)")
    add("--guidance", type=arguments.guidance, help="guidance scale (default: the model's)")
    add("--seed", type=arguments.whole_number(0, 2**64 - 1), default=0, help="default: 0")
    add("-o", "--out", type=arguments.picture_file, default="headrace.png", help="default: headrace.png")
    add("--device", type=arguments.device, help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", type=arguments.prompt, help="what to draw")
    add_picture_options(parser)


def run(options: argparse.Namespace) -> None:
    prepare_libraries()
    from headrace.cli.painter import Painter

    painter = Painter(options)
    painter.save(painter.paint(options.size, "Drawing"), options.out)
