"""The `headrace` command. Commands import PyTorch only after their arguments have been checked."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

import headrace
from headrace import Error

_COMMANDS = ("image", "video", "speak", "batch", "demo", "bench", "doctor", "run")
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"headrace: {message} (see `{self.prog} --help`)\n")


class _ShowVersion(argparse.Action):
    """argparse's own wants the text beforehand, and looking it up would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_arguments: object, **_options: object) -> NoReturn:
        print(f"headrace {headrace.__version__}")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="headrace", description="Run generative models at compiled speed.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        command = importlib.import_module(f"headrace.cli.{name}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    options = make_parser().parse_args(arguments)
    try:
        options.run(options)
    except (Error, OSError) as error:
        print(f"headrace: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("headrace: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0
