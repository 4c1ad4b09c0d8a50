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
    add("-o", "--out", type=arguments.picture_file, default="headrace.png", help="default: headrace.png")
    arguments.add_sampling_options(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", type=arguments.prompt, help="what to draw")
    add_picture_options(parser)
    arguments.add_budget_option(parser)


def run(options: argparse.Namespace) -> None:
    prepare_libraries()
    from headrace.cli.painter import Painter

    painter = Painter(options)
    painter.save(painter.paint(options.size, "Drawing"), options.out)
