"""The two sides of the speech benchmarks. Each lives in a process of its own, which never imports PyTorch."""

import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace.voice import Voice

THREADS = 2

Samples = NDArray[np.float32]


class Side(Protocol):
    @property
    def sample_rate(self) -> int: ...
    def speak(self, text: str, *, seed: int, noise: float) -> Samples: ...


class OnnxRuntimeVoice:
    """A downloaded voice in ONNX Runtime on the CPU, with its default optimisations. Only the ids are Headrace's."""

    def __init__(self, name: str, speaker: int | None = None) -> None:
        import onnxruntime

        self.pronouncer = _core.Pronouncer(name)
        model, config, styles = self.pronouncer.files
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        onnxruntime.set_seed(0)
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._speaker = speaker
        self._styles = np.fromfile(styles, "<f4").reshape(-1, 1, 256) if styles.suffix == ".bin" else None
        self._config = json.loads(config.read_bytes())
        self.sample_rate: int = 24000 if self._styles is not None else self._config["audio"]["sample_rate"]

    def _inputs(self, ids: list[int], noise: float) -> dict[str, NDArray[Any]]:
        if self._styles is not None:
            style = self._styles[min(len(ids) - 2, 509)]
            return {"input_ids": np.array([ids]), "style": style, "speed": np.ones(1, np.float32)}
        given = self._config["inference"]
        scales = np.array([given["noise_scale"] * noise, given["length_scale"], given["noise_w"] * noise], np.float32)
        speaker = {} if self._speaker is None else {"sid": np.array([self._speaker])}
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales, **speaker}

    def speak(self, text: str, *, seed: int = 0, noise: float = 1) -> Samples:
        """A session's noise is seeded when it is made, so `seed` has no effect."""
        pieces = [self._session.run(None, self._inputs(ids, noise))[0].ravel() for ids in self.pronouncer.ids(text)]
        return np.concatenate(pieces)


_side: Side


def open_headrace(name: str, device: str, allow_tf32: bool) -> int:
    global _side
    _side = Voice(name, device=device, threads=THREADS, allow_tf32=allow_tf32)
    return _side.sample_rate


def open_onnxruntime(name: str) -> int:
    global _side
    _side = OnnxRuntimeVoice(name)
    return _side.sample_rate


def speak(text: str, noise: float = 1) -> Samples:
    return _side.speak(text, seed=0, noise=noise)


def time_speech(text: str) -> tuple[float, float]:
    """Seconds taken, and seconds of speech."""
    start = time.perf_counter()
    samples = speak(text)
    return time.perf_counter() - start, len(samples) / _side.sample_rate


def time_saving(text: str) -> float:
    assert isinstance(_side, Voice)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        _side.save(text, Path(folder, "book.wav"), seed=0)
        return time.perf_counter() - start


def peak_mib() -> float:
    """The most that this process has held in memory."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024
