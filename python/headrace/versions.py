"""The oldest releases that Headrace works with. Any later one is tried."""

import re
import sys

OLDEST = {"torch": "2.5", "diffusers": "0.35"}


def too_old(package: str) -> str | None:
    """What is wrong with the installed release and how to mend it, if anything. The package is not imported."""
    installed, oldest = _installed(package), OLDEST[package]
    if not (release := _release(installed)) or release >= _release(oldest):
        return None
    return f"Headrace needs {package} {oldest} or later, and this is {installed}: pip install '{package}>={oldest}'."


def _installed(package: str) -> str:
    """The imported module comes first, since a checkout on the path has no record, or another copy's."""
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    from importlib import metadata

    try:
        return metadata.version(package) or ""
    except metadata.PackageNotFoundError:
        return ""


def _release(version: str) -> tuple[int, ...]:
    """Major and minor, so that nightly and vendors' builds count as the release that they lead to."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()
