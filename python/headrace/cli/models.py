"""Finds the model that a command draws with: a folder, the Hugging Face hub or the embedded one."""

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from headrace import Error, embedded

DEFAULT = "stabilityai/sd-turbo"
EMBEDDED = "embedded"
WAN = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"

_INDEX = "model_index.json"
_PROBE_SECONDS = 5


@dataclass(frozen=True)
class Model:
    """Where a pipeline's files are, and how it is meant to be sampled."""

    name: str
    folder: Path
    steps: int = 25
    guidance: float | None = None  # None leaves it to the pipeline, here and below.
    size: tuple[int, int] | None = None
    frames: int | None = None


def summary(error: BaseException) -> str:
    """The first line of a library's error, which often runs to several paragraphs."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _why_hub_refuses(repository: str) -> str | None:
    """Asks once, with a short limit: the hub's downloads retry and wait far longer."""
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    try:
        url = huggingface_hub.hf_hub_url(repository, _INDEX)
        huggingface_hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)
    except OfflineModeIsEnabled:
        return "offline mode is on"
    except HfHubHTTPError as error:
        return f"the hub answered {error.response.status_code}"
    except Exception as error:  # The hub's HTTP client, and so its errors, vary by release.
        return f"the hub cannot be reached: {summary(error)}"
    return None


def _download(repository: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    refusal = _why_hub_refuses(repository)
    if refusal and not isinstance(try_to_load_from_cache(repository, _INDEX), str):
        raise Error(refusal)

    from diffusers import DiffusionPipeline

    def files(variant: str | None) -> Path:
        return Path(DiffusionPipeline.download(repository, variant=variant, local_files_only=bool(refusal)))

    try:
        try:
            return files("fp16")  # Half the download, where the model has it.
        except (ValueError, FileNotFoundError):
            return files(None)
    except Exception as error:
        raise Error(refusal or summary(error)) from error


def _from_hub(repository: str) -> Model:
    model = Model(repository, _download(repository))
    if repository == WAN:
        return replace(model, steps=50, size=(1280, 704), frames=121)
    # These are distilled to need no guidance and one to four steps.
    is_turbo = repository in (DEFAULT, "stabilityai/sdxl-turbo")
    return replace(model, steps=2, guidance=0.0) if is_turbo else model


def _from_folder(folder: Path) -> Model:
    if not folder.exists():
        raise Error(f"the model folder {folder} does not exist; name a folder, or a hub model such as {DEFAULT}")
    if not (folder / _INDEX).is_file():
        raise Error(f"{folder} is not a diffusers pipeline: name a folder that holds a {_INDEX}")
    return Model(str(folder), folder)


def find(name: str | None) -> Model:
    """Returns the named model or raises. Only the default, None, may give way to the embedded one."""
    if name is None:
        try:
            return _from_hub(DEFAULT)
        except Error as error:
            print(
                f"Cannot get {DEFAULT} ({error}); using the embedded model, which only draws "
                f'coloured shapes, such as "{embedded.EXAMPLE_PROMPT}".',
                file=sys.stderr,
            )
            return find(EMBEDDED)
    if name == EMBEDDED:
        return Model("the embedded model", embedded.FOLDER, embedded.STEPS, embedded.GUIDANCE)
    folder = Path(os.path.expanduser(name))
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return _from_folder(folder)
    try:
        return _from_hub(name)
    except Error as error:
        raise Error(
            f"{name} is not a folder, and the hub cannot supply it ({error}). "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from error
