"""What one row asks for: its cells checked, the command's settings filled in, and its file named."""

import functools
import hashlib
import json
import os
import re
import unicodedata
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace import UsageError
from headrace.cli import arguments

_SAMPLING = ("negative_prompt", "size", "steps", "guidance", "lora", "lora_scale")
SETTINGS_OF = {
    "pictures": ("seed", *_SAMPLING),
    "videos": ("seed", *_SAMPLING, "frames", "fps"),
    "speech": ("seed", "voice", "speaker", "speed"),
}
FORMATS_OF = {"pictures": ("png", "jpg", "webp"), "videos": ("mp4",), "speech": ("wav", "flac", "ogg")}
COLUMNS = ("prompt", "name", "width", "height", *dict.fromkeys(name for it in SETTINGS_OF.values() for name in it))

_KEY_DIGITS = 12
_PROMPT_BYTES_IN_NAME = 60
_LONGEST_NAME_BYTES = 200


def _whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"\d{1,3}[.,]000", text):
            raise ArgumentTypeError(f"{text!r} may or may not be thousands; write only digits")
        if re.fullmatch(r"[\d.,]+[eE]\+?\d+", text):
            raise ArgumentTypeError(f"{text!r} has lost digits; in a spreadsheet, format the column as text")
        grouped = re.fullmatch(r"([1-9]\d{0,2}([.,'\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", text)
        digits = re.sub(r"\D", "", grouped[1]) if grouped else re.sub(r"[.,]0+$", "", text.removeprefix("+"))
        return arguments.whole_number(lowest, highest)(digits)

    return parse


def _number(lowest: float, highest: float) -> Callable[[str], float]:
    return lambda text: arguments.number(lowest, highest)(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


PARSERS: dict[str, Callable[[str], Any]] = {
    "seed": _whole_number(0, 2**64 - 1),
    "size": lambda text: arguments.size(re.sub(r"\s*[xX*\N{MULTIPLICATION SIGN}]\s*", "x", text)),
    "width": _whole_number(1, 2**31),
    "height": _whole_number(1, 2**31),
    "steps": _whole_number(1, 999),
    "guidance": _number(0, 1000),
    "lora_scale": _number(-100, 100),
    "frames": _whole_number(1, 4001),
    "fps": _whole_number(1, 240),
    "speed": _number(0.25, 4),
}


@dataclass(frozen=True)
class Job:
    line: int
    prompt: str
    settings: dict[str, Any]
    file: str
    """A plain name, with no folder."""
    key: str
    """Changes with whatever decides the result."""

    @property
    def group(self) -> str:
        """What a worker must load for it."""
        return json.dumps([self.settings.get(name) for name in ("lora", "voice", "speaker")])


@functools.lru_cache(maxsize=1024)
def located(name: str, folder: Path) -> tuple[str, object]:
    """A local file or folder's full path, with a digest of its sizes and times; any other name as it is."""
    path = folder / os.path.expanduser(name)
    if not os.path.exists(path):
        return name, None
    files = sorted(it for it in path.rglob("*") if it.is_file()) if path.is_dir() else [path]
    stamps = [(it.stat().st_size, it.stat().st_mtime_ns) for it in files]
    return os.path.abspath(path), hashlib.sha256(repr(stamps).encode()).hexdigest()


def _plain_name(text: str, longest_bytes: int) -> str:
    """Letters and digits of any script, joined by dots, dashes and underscores: never a path or an option."""
    kept = (
        it if it in "._" or unicodedata.category(it)[0] in "LMN" else "-" for it in unicodedata.normalize("NFC", text)
    )
    name = re.sub(r"\.\.+", ".", re.sub(r"-+", "-", "".join(kept))).strip("-.")
    return name.encode()[:longest_bytes].decode(errors="ignore").rstrip("-.")


@dataclass(frozen=True)
class Order:
    """What all the rows share."""

    kind: str
    file_format: str
    model: str | None
    device: str | None
    defaults: dict[str, Any]
    """By setting. Paths in them are relative to the current folder."""
    folder: Path
    """The job file's, to which its own paths are relative."""

    def job(self, line: int, cells: Mapping[str, str]) -> Job:
        """Raises UsageError, naming the cell."""
        if not (prompt := cells.get("prompt")):
            raise UsageError("it has no prompt")
        own = {name: _parsed(name, cells[name]) for name in SETTINGS_OF[self.kind] if name in cells}
        if "size" in SETTINGS_OF[self.kind] and ("width" in cells or "height" in cells):
            if "size" in cells or not ("width" in cells and "height" in cells):
                raise UsageError("give either a size, or both a width and a height")
            own["size"] = _parsed("size", "x".join(str(_parsed(it, cells[it])) for it in ("width", "height")))
        defaults = self.defaults | ({"speaker": None} if "voice" in own else {})
        settings = {name: value for name, value in (defaults | own).items() if value is not None}
        stamps = [self.model and located(self.model, Path())]
        for name in ("lora", "voice"):
            if name in settings:
                settings[name], stamp = located(settings[name], self.folder if name in own else Path())
                stamps.append((name, stamp))
        content = json.dumps([self.kind, self.file_format, prompt, settings, stamps], sort_keys=True)
        key = hashlib.sha256(content.encode()).hexdigest()
        if "name" not in cells:
            stem = f"{_plain_name(prompt.lower(), _PROMPT_BYTES_IN_NAME)}-{key[:_KEY_DIGITS]}".lstrip("-")
        elif not (stem := _plain_name(cells["name"].removesuffix(f".{self.file_format}"), _LONGEST_NAME_BYTES)):
            raise UsageError(f"its name, {cells['name']!r}, has no letter or digit")
        return Job(line, prompt, settings, f"{stem}.{self.file_format}", key)


def _parsed(name: str, text: str) -> Any:
    if name not in PARSERS:
        return text
    try:
        # The two ways in which a spreadsheet is told to leave a number as it is.
        return PARSERS[name](re.sub(r"""^'|^="(.*)"$""", r"\1", text))
    except (ArgumentTypeError, ValueError) as error:
        raise UsageError(f"{name}: {error}") from None
