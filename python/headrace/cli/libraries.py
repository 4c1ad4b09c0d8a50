"""The optional libraries that the commands need."""

import importlib.util
import os

from headrace import Error


def prepare_libraries() -> None:
    """Checks that they are installed, and keeps their advice to programmers off the terminal."""
    missing = [name for name in ("torch", "diffusers", "transformers") if not importlib.util.find_spec(name)]
    if missing:
        raise Error(f"this command needs {', '.join(missing)}: pip install 'headrace[image]'")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
