"""The speech rows: Piper and Kokoro from text to samples, beside ONNX Runtime."""

import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from headrace import Error, _core
from headrace.bench.experiments import Measurements
from headrace.bench.rows import Row, Target
from headrace.bench.speech import sides
from headrace.bench.speech.prose import PASSAGE, SENTENCES, WARM_UP
from headrace.bench.speech.quality import Listener, spectral_difference
from headrace.bench.speech.sides import Samples
from headrace.voice import DEFAULT_VOICE, Voice, download

T = TypeVar("T")
_Timing = tuple[float, float]  # Seconds taken, and seconds of speech.

_VOICES = {"piper": DEFAULT_VOICE, "kokoro": "af_heart"}
# Both engines' threads spin for a while after a call, and must not be on the cores when the other's turn comes.
_SETTLING_SECONDS = 0.1
# Kokoro takes the phase of nearly empty frequency bins, so rounding alone changes its sound by a few percent.
_MOST_SPECTRAL_DIFFERENCE = {"piper": 1e-3, "kokoro": 0.15}


class _Process:
    def __init__(self, pool: ProcessPoolExecutor) -> None:
        self._pool = pool

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._pool.submit(function, *arguments).result()


@contextmanager
def _side(opener: Callable[..., int], *arguments: Any) -> Iterator[_Process]:
    """A new process with a voice that has said one word."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = _Process(pool)
        process(opener, *arguments)
        process(sides.speak, WARM_UP)
        yield process


def voice_of(family: str) -> str:
    if not importlib.util.find_spec("onnxruntime"):
        raise Error("the speech rows compare with ONNX Runtime: pip install onnxruntime")
    name = os.environ.get(f"HEADRACE_{family.upper()}_VOICE", _VOICES[family])
    download(name)
    return name


def require_unseen_lengths(voice: str, sentences: Sequence[str]) -> None:
    lengths = [len(ids) for ids in _core.Pronouncer(voice).ids(" ".join([WARM_UP, *sentences]))]
    if repeats := [position for position, length in enumerate(lengths) if length in lengths[:position]]:
        raise Error(f"with this voice and espeak-ng, sentences {repeats} are as long as earlier ones")


def require_alike(family: str, samples: Samples, expected: Samples, whose: str) -> float:
    difference = spectral_difference(samples, expected)
    if not difference <= _MOST_SPECTRAL_DIFFERENCE[family]:
        raise Error(f"the spectrum is {difference:.2g} from {whose}, over {_MOST_SPECTRAL_DIFFERENCE[family]}")
    return difference


def _require_same_sound(family: str, ours: _Process, peer: _Process, sentence: str) -> float:
    noise = 0 if family == "piper" else 1
    samples, expected = (side(sides.speak, sentence, noise) for side in (ours, peer))
    return require_alike(family, samples, expected, "ONNX Runtime's")


def _times_real_time(timings: Sequence[_Timing]) -> float:
    return sum(spoken for _, spoken in timings) / sum(taken for taken, _ in timings)


def _unseen_and_repeated(unseen: Sequence[_Timing], repeated: Sequence[_Timing]) -> Measurements:
    return {
        "unseen_ms": 1000 * statistics.mean(taken for taken, _ in unseen),
        "repeated_ms": 1000 * statistics.mean(taken for taken, _ in repeated),
    }


def against_onnxruntime(family: str, sentences: Sequence[str], _device: torch.device) -> Measurements:
    """A call for each sentence, the sides taking turns. Headrace then says the sentence again."""
    voice = voice_of(family)
    require_unseen_lengths(voice, sentences)
    unseen: list[_Timing] = []
    repeated: list[_Timing] = []
    peers: list[_Timing] = []
    with _side(sides.open_headrace, voice, "cpu", False) as ours, _side(sides.open_onnxruntime, voice) as peer:
        for sentence in sentences:
            for process, timings in ((peer, peers), (ours, unseen), (ours, repeated)):
                time.sleep(_SETTLING_SECONDS)
                timings.append(process(sides.time_speech, sentence))
        return _unseen_and_repeated(unseen, repeated) | {
            "headrace_speed": _times_real_time(unseen),
            "onnxruntime_speed": _times_real_time(peers),
            "headrace_mib": ours(sides.peak_mib),
            "onnxruntime_mib": peer(sides.peak_mib),
            "difference": _require_same_sound(family, ours, peer, sentences[0]),
        }


def whole_passage(family: str, sentences: Sequence[str], allow_tf32: bool, device: torch.device) -> Measurements:
    """One call for all the sentences."""
    voice = voice_of(family)
    require_unseen_lengths(voice, sentences)
    with _side(sides.open_headrace, voice, str(device), allow_tf32) as ours:
        speed = _times_real_time([ours(sides.time_speech, " ".join(sentences))])
    return {"tf32_speed" if allow_tf32 else "float32_speed": speed}


def unseen_lengths(family: str, sentences: Sequence[str], device: torch.device) -> Measurements:
    """Each sentence's first call against its third, since a GPU may spend the second on recording."""
    voice = voice_of(family)
    with _side(sides.open_headrace, voice, str(device), False) as ours:
        timings = [[ours(sides.time_speech, sentence) for _ in range(3)] for sentence in sentences]
        with _side(sides.open_onnxruntime, voice) as peer:
            difference = _require_same_sound(family, ours, peer, sentences[0])
    return _unseen_and_repeated([t[0] for t in timings], [t[2] for t in timings]) | {"difference": difference}


def _seconds_to_first_audio(command: Sequence[str | Path]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        first = process.stdout.read(2)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode or not first:
        raise Error(f"{' '.join(map(str, command))} gave no audio")
    return seconds


def first_audio(sentence: str, repeats: int, _device: torch.device) -> Measurements:
    voice, threads = voice_of("piper"), str(sides.THREADS)
    model, config, _ = _core.Pronouncer(voice).files
    options = ["--voice", voice, "--device", "cpu", "--threads", threads, "--format", "raw", "--out", "-"]
    commands: list[list[str | Path]] = [
        [sys.executable, "-m", "headrace", "speak", sentence, *options],
        [sys.executable, Path(__file__).with_name("peer_start.py"), model, config, sentence, threads],
    ]
    ours, peer = zip(*([_seconds_to_first_audio(command) for command in commands] for _ in range(repeats)), strict=True)
    return {"headrace_s": statistics.median(ours), "onnxruntime_s": statistics.median(peer)}


def long_book(text: str, _device: torch.device) -> Measurements:
    measured = {}
    for name, copies in (("short", 1), ("long", 10)):
        with _side(sides.open_headrace, voice_of("piper"), "cpu", False) as ours:
            measured[f"{name}_s"] = ours(sides.time_saving, "\n\n".join([text] * copies))
            measured[f"{name}_mib"] = ours(sides.peak_mib)
    return measured


def words_heard(family: str, sentences: Sequence[str], _device: torch.device) -> Measurements:
    voice, listener = voice_of(family), Listener()
    measured = {}
    for name, side in (("headrace", Voice(voice)), ("onnxruntime", sides.OnnxRuntimeVoice(voice))):
        recordings = [side.speak(sentence, seed=0) for sentence in sentences]
        measured[f"{name}_percent"] = listener.word_error_percent(recordings, side.sample_rate, sentences)
    return measured


def _ratio(title: str, above: str, below: str, bound: float, shown: str) -> Target:
    return Target(title, lambda m: m[above] / m[below], "x", "at most", bound, shown)


def _unseen_target(bound: float) -> Target:
    shown = "unseen {unseen_ms:.1f}, repeated {repeated_ms:.1f} ms a sentence"
    return _ratio("an unseen length, against the same sentence again", "unseen_ms", "repeated_ms", bound, shown)


def _cpu_row(family: str) -> Row:
    speed = Target(
        "speed, against ONNX Runtime",
        lambda m: m["headrace_speed"] / m["onnxruntime_speed"],
        "x",
        "at least",
        1.3,
        "ONNX Runtime {onnxruntime_speed:.2f}, Headrace {headrace_speed:.2f} times real time",
    )
    shown = "ONNX Runtime {onnxruntime_mib:.0f}, Headrace {headrace_mib:.0f} MiB"
    memory = _ratio("peak memory, against ONNX Runtime", "headrace_mib", "onnxruntime_mib", 1, shown)
    experiment = partial(against_onnxruntime, family, SENTENCES)
    return Row(f"cpu-{family}", "cpu", (experiment,), (speed, memory, _unseen_target(1.1)))


def _gpu_row(family: str, bound: float) -> Row:
    passages = [partial(whole_passage, family, SENTENCES, allow_tf32) for allow_tf32 in (False, True)]
    shown = "float32 {float32_speed:.0f}, with TF32 allowed {tf32_speed:.0f} times real time"
    speed = Target("speed, against real time", lambda m: m["float32_speed"], "x", "at least", bound, shown)
    return Row(family, "cuda", (*passages, partial(unseen_lengths, family, SENTENCES)), (speed, _unseen_target(1.3)))


def _words_row(family: str) -> Row:
    errors = Target(
        "Whisper's word error rate, from ONNX Runtime's",
        lambda m: abs(m["headrace_percent"] - m["onnxruntime_percent"]),
        " points",
        "at most",
        2,
        "ONNX Runtime {onnxruntime_percent:.1f}%, Headrace {headrace_percent:.1f}%",
    )
    return Row(f"{family}-words", "cpu", (partial(words_heard, family, SENTENCES[:20]),), (errors,))


_STARTS = "ONNX Runtime {onnxruntime_s:.2f}, Headrace {headrace_s:.2f} s"

ROWS = (
    _gpu_row("piper", 400),
    _gpu_row("kokoro", 200),
    *map(_cpu_row, _VOICES),
    Row(
        "piper-start",
        "cpu",
        (partial(first_audio, SENTENCES[0], 7),),
        (
            Target("new process to first audio", lambda m: m["headrace_s"], " s", "at most", 1, _STARTS),
            _ratio("the same, against ONNX Runtime", "headrace_s", "onnxruntime_s", 1, _STARTS),
        ),
    ),
    # Ten times the time and the same memory, each to within 5%, since no two runs measure the same.
    Row(
        "piper-book",
        "cpu",
        (partial(long_book, PASSAGE),),
        (
            _ratio("time for ten times the text", "long_s", "short_s", 10.5, "{short_s:.1f} and {long_s:.1f} s"),
            _ratio("peak memory for it", "long_mib", "short_mib", 1.05, "{short_mib:.0f} and {long_mib:.0f} MiB"),
        ),
    ),
    *map(_words_row, _VOICES),
)
