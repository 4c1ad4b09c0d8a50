"""The optional libraries that the commands need."""

import importlib.util
import os

from headrace import Error, obstacles, versions

_DIFFUSERS = ("torch", "diffusers", "transformers")
_NEEDS = {"image": _DIFFUSERS, "video": (*_DIFFUSERS, "av", "ftfy")}


def prepare_libraries(extra: str = "image") -> None:
    """Checks that they are installed and usable, and keeps their advice to programmers off the terminal."""
    missing = [name for name in _NEEDS[extra] if not importlib.util.find_spec(name)]
    if missing:
        raise Error(f"this command needs {', '.join(missing)}: pip install 'headrace[{extra}]'")
    if reason := obstacles.known_without_torch() or versions.too_old("diffusers"):
        raise Error(reason)
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
