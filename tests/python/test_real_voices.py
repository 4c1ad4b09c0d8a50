"""Voices from the hub, against ONNX Runtime and Whisper, and the speech rows of `headrace bench` on a few sentences."""

import os
from functools import partial

import numpy as np
import pytest
import torch

import headrace
from headrace import Voice, _core
from headrace.bench.speech import rows
from headrace.bench.speech.prose import PASSAGE, SENTENCES, WARM_UP
from headrace.bench.speech.quality import word_errors
from headrace.bench.speech.sides import OnnxRuntimeVoice
from headrace.voice import DEFAULT_VOICE, download
from helpers import open_vulkan

KOKORO = os.environ.get("HEADRACE_KOKORO_VOICE", "af_heart")
FEW = (SENTENCES[1], SENTENCES[3], SENTENCES[5])


def downloaded(name):
    try:
        download(name)
    except headrace.Error as error:
        pytest.skip(str(error))
    return name


@pytest.mark.parametrize("name", [DEFAULT_VOICE, "en_US-john-medium", "en_GB-cori-high"])
def test_piper_without_noise_gives_the_samples_of_onnxruntime(name, device):
    text = "It costs $2.75. Is that all?"
    ours = Voice(downloaded(name), device=device).speak(text, noise=0)
    theirs = OnnxRuntimeVoice(name).speak(text, noise=0)
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


def test_piper_on_vulkan_gives_the_samples_of_the_cpu():
    open_vulkan()
    voices = [Voice(downloaded(DEFAULT_VOICE), device=device) for device in ("vulkan", "cpu")]
    ours, expected = (voice.speak("Yes.", noise=0) for voice in voices)
    assert voices[0].device.startswith("vulkan")
    assert np.linalg.norm(ours - expected) < 1e-4 * np.linalg.norm(expected)


def test_a_seed_decides_the_samples_whole_or_streamed(device):
    voice, text = Voice(downloaded(DEFAULT_VOICE), device=device), "Once more. Once more."
    first, second = voice.stream(text, seed=1)
    assert np.array_equal(np.concatenate([first, second]), voice.speak(text, seed=1))
    assert not np.array_equal(first, second)
    assert not np.array_equal(voice.speak(text, seed=1), voice.speak(text, seed=2))
    assert not np.array_equal(voice.speak(text), voice.speak(text))
    assert len(voice.speak(text, speed=2, noise=0)) < 0.75 * len(voice.speak(text, noise=0))


def test_kokoro_keeps_the_timing_of_onnxruntime(tmp_path, device):
    # The model needs a real style to make speech, but not to choose the durations.
    style = tmp_path / "af_seeded.bin"
    np.random.default_rng(0).normal(0, 0.1, (510, 256)).astype("<f4").tofile(style)
    ours = Voice(downloaded(str(style)), device=device).speak("Good night.")
    assert ours.shape == OnnxRuntimeVoice(str(style)).speak("Good night.").shape


def test_the_command_speaks_with_no_voice_named_and_lists_the_others(headrace_command, tmp_path):
    downloaded(DEFAULT_VOICE)
    assert headrace_command("speak", "Hello", "-o", str(tmp_path / "a.wav"))[0] == 0
    assert (tmp_path / "a.wav").stat().st_size > 10000
    status, listing, _ = headrace_command("speak", "--list-voices")
    assert status == 0
    assert {"af_heart", DEFAULT_VOICE} <= {line.split()[0] for line in listing.splitlines()}


@pytest.mark.parametrize(("family", "name"), [("piper", DEFAULT_VOICE), ("kokoro", KOKORO)], ids=["piper", "kokoro"])
def test_whisper_hears_the_words(family, name):
    downloaded(name)
    measured = rows.words_heard(family, FEW, torch.device("cpu"))
    # One word of these 21 is nearly 5 points. The rows in `headrace bench` have enough words to tell 2.
    assert measured["headrace_percent"] <= min(measured["onnxruntime_percent"] + 5, 10)


def test_word_errors_count_insertions_deletions_and_replacements():
    assert [word_errors(heard, "abcd") for heard in ("abcd", "", "abd", "xabcd", "axcy")] == [0, 4, 1, 1, 2]


def test_no_two_sentences_of_the_benchmark_are_as_long(tmp_path):
    np.zeros((510, 256), "<f4").tofile(tmp_path / "af_silent.bin")
    for name in (DEFAULT_VOICE, str(tmp_path / "af_silent.bin")):
        lengths = [len(ids) for ids in _core.Pronouncer(downloaded(name)).ids(f"{WARM_UP} {PASSAGE}")]
        assert len(set(lengths)) == len(lengths) == len(SENTENCES) + 1 > 30


@pytest.mark.parametrize("name", ["piper", "cpu-piper", "piper-start", "piper-book"])
def test_each_row_measures_what_its_targets_read(name):
    downloaded(DEFAULT_VOICE)
    (row,) = (row for row in rows.ROWS if row.name == name)
    shorter = {SENTENCES: FEW[:1], PASSAGE: "Hi.", 7: 1}
    measured = {}
    for experiment in row.experiments:
        measured |= partial(experiment.func, *(shorter.get(a, a) for a in experiment.args))(torch.device("cpu"))
    for target in row.targets:
        assert target.value(measured) > 0
        assert target.sides.format_map(measured)
