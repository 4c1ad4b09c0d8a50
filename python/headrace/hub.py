"""The voices on the Hugging Face hub. Its client is imported only when something must be fetched."""

import json
from collections.abc import Sequence
from pathlib import Path

from headrace.errors import Error

_PIPER = "rhasspy/piper-voices"

# Kokoro v1.0's voices, less the Japanese and Chinese ones, whose phonemes espeak-ng cannot supply.
_KOKORO = {
    "English (United States)": "af_alloy af_aoede af_bella af_heart af_jessica af_kore af_nicole af_nova af_river "
    "af_sarah af_sky am_adam am_echo am_eric am_fenrir am_liam am_michael am_onyx am_puck am_santa",
    "English (Great Britain)": "bf_alice bf_emma bf_isabella bf_lily bm_daniel bm_fable bm_george bm_lewis",
    "Spanish": "ef_dora em_alex em_santa",
    "French": "ff_siwis",
    "Hindi": "hf_alpha hf_beta hm_omega hm_psi",
    "Italian": "if_sara im_nicola",
    "Portuguese (Brazil)": "pf_dora pm_alex pm_santa",
}

Listing = list[tuple[str, str, int]]
"""Each voice's name, language and number of speakers."""


def _download(repository: str, file: str, remedy: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise Error(f"downloading {file} needs the hub's client: pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # Its errors come from several libraries, and share no other base.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise Error(f"cannot download {file} from {repository}: {cause}. {remedy}") from error


def download_voice(name: str, repository: str, files: Sequence[str]) -> None:
    """Puts the files in the hub's cache, where the engine looks for them."""
    for file in files:
        _download(repository, file, f"Check {name!r} against `headrace speak --list-voices`, or name a local folder.")


def kokoro_voices() -> Listing:
    return [(name, language, 1) for language, names in _KOKORO.items() for name in names.split()]


def piper_voices() -> Listing:
    index = json.loads(_download(_PIPER, "voices.json", "Piper's voices cannot be listed.").read_bytes())
    return [
        (name, "{name_english} ({country_english})".format_map(voice["language"]), voice["num_speakers"])
        for name, voice in sorted(index.items())
    ]
