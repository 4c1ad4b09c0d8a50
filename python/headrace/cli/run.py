"""Run an unchanged Python script, which gets host memory when the GPU is full."""

import argparse
import runpy
import sys
import traceback
import zipfile
from pathlib import Path
from types import ModuleType

from headrace import UsageError, spill
from headrace.sizes import parse_bytes


def _amount(text: str) -> int:
    try:
        return parse_bytes(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host-limit",
        type=_amount,
        metavar="AMOUNT",
        help="the most host memory to spill into, such as 32GiB (default: three quarters of what is available)",
    )
    # One argument for both, since argparse would otherwise swallow a `--` meant for the script.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")


def _run_as_main(script: Path) -> None:
    """runpy would take the script's module away after its last line, though its threads and exit handlers need it."""
    if script.suffix == ".pyc" or zipfile.is_zipfile(script):
        runpy.run_path(str(script), run_name="__main__")
        return
    code = compile(script.read_bytes(), str(script), "exec", dont_inherit=True)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(script)
    exec(code, vars(main))


def run(options: argparse.Namespace) -> None:
    if not options.command:
        raise UsageError("name a script: headrace run [--host-limit AMOUNT] SCRIPT [ARGUMENT ...]")
    script = Path(options.command[0]).absolute()
    if not script.is_file():
        raise UsageError(f"there is no script at {script}")
    spill.enable(options.host_limit)
    sys.argv = options.command
    sys.path[0] = str(script.resolve().parent)
    try:
        _run_as_main(script)
    except Exception as error:
        # The script's errors are shown as Python shows them, not as one line of ours.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        raise SystemExit(1) from None
