"""headrace.Voice, on voices that echo their inputs."""

import gc
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace import Voice
from tiny_voices import KOKORO_IDS, PIPER_IDS, given, write_kokoro, write_piper


@pytest.fixture(scope="module")
def piper(tmp_path_factory):
    return Voice(write_piper(tmp_path_factory.mktemp("piper")))


@pytest.fixture(scope="module")
def kokoro(tmp_path_factory):
    return Voice(write_kokoro(tmp_path_factory.mktemp("kokoro")))


def children():
    tasks = Path("/proc/self/task").iterdir()
    return {int(child) for task in tasks for child in (task / "children").read_text().split()}


def resident_mib():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def test_piper_is_given_its_ids_and_scales(piper):
    assert piper.phonemes('"Cats," he said (twice)!') == "kˈæts, hiː sˈɛd, twˈaɪs!"
    ids = [PIPER_IDS[symbol] for symbol in "^_k_ˈ_æ_t_._$"]
    samples = piper.speak("Cat.", speed=2, noise=0.5)
    assert (samples.dtype, samples.ndim, piper.sample_rate, piper.device) == (np.float32, 1, 16000, "cpu")
    assert given(samples) == [*ids, len(ids), 0.25, 0.75, 0.125]


def test_piper_settings_may_join_and_replace_phonemes(tmp_path):
    ids = {symbol: [number] for symbol, number in PIPER_IDS.items()} | {"aɪ": [200, 201]}
    voice = Voice(write_piper(tmp_path, phoneme_id_map=ids, vowel_clusters=[["a", "ɪ"]], phoneme_map={"t": ["d"]}))
    assert given(voice.speak("tie"))[:-4] == [*(PIPER_IDS[symbol] for symbol in "^_d_ˈ_"), 200, 201, 0, 2]


@pytest.mark.parametrize(("speaker", "number"), [(None, 0), ("bo", 2), (1, 1), ("2", 2)])
def test_a_piper_speaker_is_chosen_by_name_or_number(tmp_path, speaker, number):
    voice = Voice(write_piper(tmp_path, num_speakers=3, speaker_id_map={"al": 0, "bo": 2}), speaker=speaker)
    assert voice.speakers == ["al", "1", "bo"]
    assert given(voice.speak("Hi"))[-1] == number


def test_kokoro_is_given_its_ids_style_and_speed(kokoro):
    phonemes = kokoro.phonemes('A "choice" (go), now—why?')
    assert phonemes == "ə “ʧˈYs” (ɡˈO), nˈW— wˈI?"
    ids = [0, *(KOKORO_IDS[symbol] for symbol in phonemes), 0]
    assert given(kokoro.speak('A "choice" (go), now—why?', speed=1.5)) == [*ids, *[len(phonemes)] * 256, 1.5]


def test_a_kokoro_voice_brings_its_accent(tmp_path):
    folder = write_kokoro(tmp_path)
    for voice in (Voice(folder, speaker="bf_tiny"), Voice(folder / "voices" / "bf_tiny.bin")):
        assert voice.phonemes("Go") == "ɡˈQ"
        assert given(voice.speak("Go"))[-2] == -3


def test_another_kokoro_export_is_read_from_the_file(tmp_path):
    voice = Voice(write_kokoro(tmp_path, ids="tokens", speed="int32"))
    assert given(voice.speak("Go", speed=2))[-1] == 2
    with pytest.raises(headrace.Error, match="only whole speeds"):
        voice.speak("Go", speed=1.5)


@pytest.mark.parametrize("length", [509, 510, 511, 2000])
def test_kokoro_speaks_all_of_a_long_sentence(kokoro, length):
    cats = next(count for count in range(6) if (length + 1 - 5 * count) % 6 == 0)
    words = [("cat", "kˈæt")] * cats + [("milk", "mˈɪlk")] * ((length + 1 - 5 * cats) // 6)
    text, phonemes = map(" ".join, zip(*words, strict=True))
    assert len(phonemes) == length
    symbols = list(KOKORO_IDS)
    pieces = []
    for samples in map(given, kokoro.stream(text)):
        pieces.append("".join(symbols[int(number)] for number in samples[1:-258]))
        assert len(pieces[-1]) <= 510
        assert samples[-2] == min(len(pieces[-1]), 509)
    assert " ".join(pieces) == phonemes
    assert (len(pieces) == 1) == (length <= 510)


def test_a_number_is_read_whole(piper):
    spelt = "It is two point seven five, or 1250000 dollars."
    assert piper.phonemes("It is 2.75, or $1,250,000.") == piper.phonemes(spelt)
    assert re.fullmatch(r"[^.\n]* mˈɪliən [^.,\n]* θˈaʊzənd dˈɑːlɚz\.", piper.phonemes(spelt))


@pytest.mark.parametrize(
    ("text", "harmless"),
    [
        ("Say [[h@loU]] now", "Say (h@loU) now"),
        ("Say [\u200d[ptkpt]] now", "Say (ptkpt) now"),
        ("Say \x0150S this\x00 now", "Say 50S this now"),
        ("--version -w out.wav", "version w out.wav"),
    ],
)
def test_text_stays_text(kokoro, text, harmless):
    assert kokoro.phonemes(text) == kokoro.phonemes(harmless)


def test_markup_is_read_aloud(piper):
    assert "bɹˈeɪk tˈaɪm" in piper.phonemes('Wait <break time="9s"/> here')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_bytes_are_read_as_people_save_them(kokoro, encoding):
    clean = kokoro.phonemes('"It\'s a naïve café," she said. Well-made, too.')
    saved = "\r\n“It’s a naïve\r\ncafé,” she said.\r\n\r\n\r\nWell-\r\nmade, too.\r\n"
    assert kokoro.phonemes(saved.encode(encoding)) == clean
    assert kokoro.phonemes(unicodedata.normalize("NFD", saved) + "🙂") == clean


def test_a_stream_joins_into_the_whole(piper):
    text = "One. Two, three! Four?"
    pieces = list(piper.stream(text, pause=0.01))
    assert len(pieces) == len(piper.phonemes(text).splitlines()) == 3
    assert np.array_equal(np.concatenate(pieces), piper.speak(text, pause=0.01))
    assert sum(map(len, pieces)) == len(piper.speak(text)) + 2 * 160


def test_a_stream_reads_only_a_sentence_ahead(tmp_path, monkeypatch):
    wrapper = tmp_path / "espeak"
    copy = f'while read -r line; do echo "$line" >>{tmp_path}/log; echo "$line"; done'
    wrapper.write_text(f"#!/bin/sh\n{copy} | espeak-ng $@")
    wrapper.chmod(0o755)
    monkeypatch.setenv("HEADRACE_ESPEAK", str(wrapper))
    stream = Voice(write_piper(tmp_path)).stream("One. Two. Three. Four.")
    next(stream)
    stream.close()
    assert re.findall(r"[A-Z]\w+", (tmp_path / "log").read_text()) == ["One", "Two"]


def test_a_book_comes_out_once_in_order_and_in_level_memory(piper):
    sentences = [f"Line {number} has {'more ' * (number % 23)}words." for number in range(1000)]
    levels = []
    for sentence, samples in zip(sentences, piper.stream("\n".join(sentences)), strict=True):
        assert np.array_equal(samples, piper.speak(sentence))
        levels.append(resident_mib())
    assert levels[-1] < levels[300] + 2


def test_memory_levels_off_over_a_thousand_utterances(kokoro):
    words, choices, lengths, levels = ["a", "cat", "milk", "lighthouse"], random.Random(0), set(), []
    for _ in range(1000):
        lengths.add(len(kokoro.speak(" ".join(choices.choices(words, k=choices.randint(1, 60))))))
        levels.append(resident_mib())
    assert len(lengths) > 300
    assert max(levels[300:]) < levels[300] + 4


@pytest.mark.parametrize("device", ["cuda:99", "vulkan:99"])
def test_a_missing_device_is_an_error_and_the_one_in_use_is_told(tmp_path, device):
    with pytest.raises(headrace.DeviceError, match="(?i)cuda|nvidia" if "cuda" in device else "(?i)vulkan"):
        Voice(write_piper(tmp_path), device=device)
    assert Voice(tmp_path).device == "cpu"


def test_threads_share_a_voice(piper):
    texts = [f"Caller {number} speaks. Then {'more ' * number}stops." for number in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for text, samples in zip(texts, pool.map(piper.speak, texts), strict=True):
            assert np.array_equal(samples, piper.speak(text))


def test_espeak_is_one_process_that_is_replaced_if_it_dies(tmp_path):
    others = children()
    voice = Voice(write_piper(tmp_path))
    (espeak,) = children() - others
    expected = voice.phonemes("Hello. Again.")
    assert children() - others == {espeak}
    os.kill(espeak, signal.SIGKILL)
    assert voice.phonemes("Hello. Again.") == expected
    assert len(children() - others - {espeak}) == 1
    del voice
    gc.collect()
    assert children() <= others


def test_a_missing_espeak_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("HEADRACE_ESPEAK", raising=False)
    with pytest.raises(headrace.Error, match="apt-get install espeak-ng"):
        Voice(write_piper(tmp_path))


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "is empty"),
        (" \r\n", {}, "is empty"),
        ("… 🙂 !", {}, "no words"),
        ("a\udcffb", {}, "lone surrogate"),
        (b"a\x81b", {}, "byte 0x81"),
        (None, {}, "str or bytes"),
        ("Hi", {"speed": 0}, "speed is 0"),
        ("Hi", {"speed": float("nan")}, "speed is nan"),
        ("Hi", {"pause": -1}, "pause is -1"),
        ("Hi", {"seed": 1.5}, "whole number"),
    ],
)
def test_bad_input_is_named_at_once_and_the_voice_still_works(piper, text, options, cause):
    with pytest.raises(headrace.Error, match=cause):
        piper.stream(text, **options)
    assert piper.phonemes("Hi") == "hˈaɪ"


def test_a_voice_is_found_by_any_of_its_paths(tmp_path):
    model = write_piper(tmp_path)
    for path in (tmp_path, f"{tmp_path}/", model, f"{model}.json", tmp_path / "tiny"):
        assert Voice(path).sample_rate == 16000
    write_piper(tmp_path, "other")
    with pytest.raises(headrace.Error, match=r"several voices.*other\.onnx, tiny\.onnx"):
        Voice(tmp_path)


def test_a_name_is_downloaded_once_and_then_read_from_the_cache(tmp_path, monkeypatch):
    source, asked = write_piper(tmp_path / "source"), []

    def download(repository, file):
        asked.append(f"{repository}/{file}")
        target = tmp_path / "hub" / "models--rhasspy--piper-voices" / "snapshots" / "abc" / file
        target.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(f"{source}.json" if file.endswith(".json") else source, target)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    for _ in range(2):
        assert Voice("de_DE-eva_k-x_low").sample_rate == 16000
    model = "rhasspy/piper-voices/de/de_DE/eva_k/x_low/de_DE-eva_k-x_low.onnx"
    assert asked == [f"{model}.json", model]


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"phoneme_type": "pinyin"}, {}, 'phoneme_type is "pinyin"'),
        ({"audio": {}}, {}, "sample_rate"),
        ({"phoneme_id_map": {"a": [1]}}, {}, "phoneme_id_map lacks"),
        ({"espeak": {"voice": "--stdout"}}, {}, "not the name of a language"),
        ({}, {"language": "zz"}, 'language "zz"'),
        ({}, {"speaker": "bo"}, "has one speaker"),
        ({"num_speakers": 2}, {"speaker": 2}, "number from 0 to 1"),
        ({}, {"device": "metal"}, "metal"),
    ],
)
def test_a_voice_that_cannot_be_used_says_why(tmp_path, settings, options, cause):
    with pytest.raises(headrace.Error, match=cause):
        Voice(write_piper(tmp_path, **settings), **options)


def test_damaged_or_mismatched_files_are_named(tmp_path):
    def refused(path, cause):
        with pytest.raises(headrace.Error, match=cause):
            Voice(path)

    model, folder = write_piper(tmp_path / "piper"), write_kokoro(tmp_path / "kokoro")
    config, style = Path(f"{model}.json"), folder / "voices" / "af_tiny.bin"
    refused(tmp_path / "nowhere", "no voice")
    refused(tmp_path, "holds no voice")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_speakers": 2}))
    refused(model, "is not the Piper voice")
    config.write_text(config.read_text()[:40])
    refused(model, r"tiny\.onnx\.json cannot be used")
    config.unlink()
    refused(model, r"needs tiny\.onnx\.json")
    shutil.copy(model, folder / "onnx" / "model.onnx")
    refused(folder, "is not Kokoro")
    refused(shutil.copy(style, style.with_name("jf_tiny.bin")), "Japanese")
    style.write_bytes(style.read_bytes()[:1000])
    refused(style, "has 1000 bytes")


def test_speech_needs_no_torch(tmp_path):
    script = "import sys, headrace; headrace.Voice(sys.argv[1]).speak('Hi'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, write_piper(tmp_path)], check=True)
