"""Make a picture, and compare Headrace with plain PyTorch as the size and the weights change."""

import argparse

from headrace import embedded
from headrace.cli import arguments, image
from headrace.cli.libraries import prepare_libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompt", type=arguments.prompt, nargs="?", default=embedded.EXAMPLE_PROMPT, help="what to draw"
    )
    image.add_picture_options(parser)


def run(options: argparse.Namespace) -> None:
    prepare_libraries()
    from headrace.cli.comparison import compare_with_plain
    from headrace.cli.painter import Painter

    compare_with_plain(Painter(options), options.size, options.out)
