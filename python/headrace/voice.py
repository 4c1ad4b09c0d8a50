"""Text to speech with Piper and Kokoro voices. See docs/speech.md. Nothing here imports PyTorch."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from headrace import _core, hub
from headrace.errors import UsageError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DEFAULT_VOICE = "en_US-ljspeech-medium"


def download(name: str, speaker: str = "") -> None:
    """Fetches whatever files of a voice this machine lacks."""
    if missing := _core.missing_voice_files(name, speaker):
        hub.download_voice(name, *missing)


class Voice:
    """A voice by its name on the Hugging Face hub, downloaded on first use, or from a file or folder.

    `speaker` is one of `speakers`, or its position there. `language` is an espeak-ng voice to read the text with, in
    place of the voice's own. `device`, `threads` and `allow_tf32` are as for Model. Threads may share a Voice.

    A text is a str, or bytes as they are in a file.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT_VOICE,
        *,
        speaker: str | int | None = None,
        language: str | None = None,
        device: str = "cpu",
        threads: int | None = None,
        allow_tf32: bool = False,
    ) -> None:
        if not isinstance(name, str | os.PathLike):
            raise UsageError(f"a voice is a name or a path, not {name!r}")
        name = os.path.expanduser(name)
        speaker = "" if speaker is None else str(speaker)
        download(name, speaker)
        self._voice = _core.Voice(name, speaker, language or "", device, threads or 0, allow_tf32)

    @property
    def sample_rate(self) -> int:
        return self._voice.sample_rate

    @property
    def speakers(self) -> list[str]:
        """Empty if there is only one."""
        return self._voice.speakers

    @property
    def device(self) -> str:
        return self._voice.device

    def phonemes(self, text: str | bytes) -> str:
        """What the model is given: a line for each array that `stream` yields."""
        return self._voice.phonemes(_checked(text))

    def speak(
        self, text: str | bytes, *, speed: float = 1, seed: int | None = None, pause: float = 0, noise: float = 1
    ) -> NDArray[np.float32]:
        """The samples of the whole text, [samples], nominally in [-1, 1].

        The same `seed` gives the same samples. `pause` adds seconds of silence between sentences. `noise` scales a
        Piper voice's random variation, and 0 removes it.
        """
        import numpy as np

        return np.concatenate(list(self.stream(text, speed=speed, seed=seed, pause=pause, noise=noise)))

    def stream(
        self, text: str | bytes, *, speed: float = 1, seed: int | None = None, pause: float = 0, noise: float = 1
    ) -> Iterator[NDArray[np.float32]]:
        """The samples that `speak` gives, a sentence at a time, each computed when it is asked for."""
        return _pieces(self._begin(text, speed, seed, pause, noise))

    def save(
        self,
        text: str | bytes,
        file: str | os.PathLike[str],
        *,
        speed: float = 1,
        seed: int | None = None,
        pause: float = 0,
        noise: float = 1,
    ) -> None:
        """Speaks into a .wav, .flac, .ogg or .raw file, which is replaced only once the new one is complete."""
        speech = self._begin(text, speed, seed, pause, noise)
        writer = _core.AudioWriter.to_file(os.path.expanduser(file), os.path.splitext(file)[1], self.sample_rate)
        try:
            while speech.write_next(writer) is not None:
                pass
            writer.finish()
        finally:
            del writer  # A traceback would keep the unfinished file on the disk.

    def _begin(self, text: str | bytes, speed: float, seed: int | None, pause: float, noise: float) -> _core.Speech:
        try:
            settings = float(speed), None if seed is None else operator.index(seed) % 2**64, float(pause), float(noise)
        except (TypeError, ValueError):
            given = f"speed={speed!r}, seed={seed!r}, pause={pause!r}, noise={noise!r}"
            raise UsageError(f"the seed must be a whole number and the rest numbers, but {given}") from None
        return self._voice.stream(_checked(text), *settings)


# A generator, so that Python itself keeps two threads from advancing one Speech.
def _pieces(speech: _core.Speech) -> Iterator[NDArray[np.float32]]:
    while (samples := speech.next()) is not None:
        yield samples


def _checked(text: str | bytes) -> str:
    if isinstance(text, bytes):
        return _core.decode_text(text, "")[0]
    if not isinstance(text, str):
        raise UsageError(f"the text must be a str or bytes, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"character {error.start} of the text is a lone surrogate, which a wrong decoding leaves; pass the bytes"
        ) from None
    return text
