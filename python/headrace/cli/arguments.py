"""Argument types for argparse, which turn bad input into one message before any slow work."""

import contextlib
import math
import os
import re
import tempfile
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from headrace.errors import UsageError
from headrace.sizes import parse_bytes

PICTURE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_SIDE_STEP = 8
_LARGEST_SIDE = 8192


def size(text: str) -> tuple[int, int]:
    """Returns width and height."""
    match = re.fullmatch(r"([0-9]+)[xX]([0-9]+)", text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, such as 512x768")
    width, height = map(int, match.groups())
    nearest = [min(max(side - side % _SIDE_STEP, _SIDE_STEP), _LARGEST_SIDE) for side in (width, height)]
    if nearest != [width, height]:
        raise ArgumentTypeError(
            f"each side must be a multiple of {_SIDE_STEP} from {_SIDE_STEP} to {_LARGEST_SIDE}, "
            f"and {text} is not; try {nearest[0]}x{nearest[1]}"
        )
    return width, height


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def number(lowest: float, highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if lowest <= float(text) <= highest:
                return float(text)
        raise ArgumentTypeError(f"{text!r} is not a number from {lowest} to {highest}")

    return parse


def guidance(text: str) -> float:
    value = float(text)
    if not (math.isfinite(value) and value >= 0):
        raise ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return value


def prompt(text: str) -> str:
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise ArgumentTypeError("the text holds bytes that are not UTF-8") from None


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|(cuda|vulkan)(:(0|[1-9][0-9]?))?", text):
        raise ArgumentTypeError(f"{text!r} is not a device; use cpu, cuda[:N] or vulkan[:N]")
    return text


def memory(text: str) -> int:
    try:
        return parse_bytes(text)
    except UsageError:
        raise ArgumentTypeError(f"{text!r} is not an amount of memory, such as 6GiB") from None


def output_file(text: str) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(text)))
    try:
        if path.exists() and not path.is_file():
            raise ArgumentTypeError(f"{path} exists and is not a plain file; name a file")
        if not path.parent.is_dir():
            raise ArgumentTypeError(f"the folder {path.parent} does not exist; create it first")
        # Only trying tells: permissions say nothing of read-only or virtual file systems.
        with tempfile.TemporaryFile(dir=path.parent):
            return path
    except OSError as error:
        raise ArgumentTypeError(f"cannot write {path}: {error.strerror}") from None


def input_file(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if not os.path.isfile(path):
        raise ArgumentTypeError(f"{path} is not a file")
    return path


def video_file(text: str) -> Path:
    path = output_file(text)
    if path.suffix.lower() != ".mp4":
        raise ArgumentTypeError(f"{path.name} must end in .mp4")
    return path


def picture_file(text: str) -> Path:
    path = output_file(text)
    if path.suffix.lower() not in PICTURE_FORMATS:
        raise ArgumentTypeError(f"{path.name} must end in one of {', '.join(PICTURE_FORMATS)}")
    return path


def add_sampling_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=whole_number(1, 999), help="denoising steps (default: the model's)")
    add("--guidance", type=guidance, help="guidance scale (default: the model's)")
    add("--seed", type=whole_number(0, 2**64 - 1), default=0, help="default: 0")
    add("--negative-prompt", type=prompt, metavar="TEXT", help="what to steer away from, with guidance above 1")
    add_device_option(parser)


def add_budget_option(parser: ArgumentParser) -> None:
    parser.add_argument("--memory-budget", type=memory, metavar="SIZE", help="such as 6GiB (default: what is free)")


def add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument("--device", type=device, help="cpu, cuda[:N] or vulkan[:N] (default: a GPU if there is one)")
