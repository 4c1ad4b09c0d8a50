"""`headrace speak`, as a process, and the C++ example beside it."""

import fcntl
import os
import pty
import re
import resource
import shutil
import signal
import struct
import subprocess
import sys
import termios
import wave
from pathlib import Path

import numpy as np
import pytest

from headrace import Voice
from tiny_voices import write_piper

ROOT = Path(__file__).parents[2]
TEXT = "Hello there. How are you?"
BOOK = "This sentence comes again and again. " * 20000


@pytest.fixture
def model(tmp_path_factory):
    return write_piper(tmp_path_factory.mktemp("voice"))


@pytest.fixture
def command(model):
    return [sys.executable, "-m", "headrace", "speak", "--voice", model, "--device", "cpu"]


@pytest.fixture
def speak(command):
    return lambda *arguments, text=b"", **options: subprocess.run(
        [*command, *arguments], input=text, capture_output=True, **options
    )


@pytest.fixture
def expected(model):
    return np.rint(Voice(model).speak(TEXT) * np.float32(32767)).astype("<i2")


def read_wav(file):
    with wave.open(str(file)) as audio:
        assert (audio.getnchannels(), audio.getsampwidth(), audio.getframerate()) == (1, 2, 16000)
        return np.frombuffer(audio.readframes(audio.getnframes()), "<i2")


def test_standard_input_goes_to_a_wav_file(speak, expected, tmp_path):
    result = speak("-o", tmp_path / "a.wav", text=TEXT.encode())
    assert (result.returncode, result.stdout) == (0, b"")
    assert b"on cpu" in result.stderr
    assert np.array_equal(read_wav(tmp_path / "a.wav"), expected)
    assert os.listdir(tmp_path) == ["a.wav"]


@pytest.mark.parametrize(("name", "kind"), [("a.flac", "FLAC"), ("a.OGG", "OGG")])
def test_the_ending_chooses_the_format(speak, expected, tmp_path, name, kind):
    soundfile = pytest.importorskip("soundfile")
    speak(TEXT, "--out", tmp_path / name, check=True)
    samples, rate = soundfile.read(tmp_path / name, dtype="int16")
    assert (soundfile.info(tmp_path / name).format, rate, len(samples)) == (kind, 16000, len(expected))
    assert np.corrcoef(samples, expected)[0, 1] > (0.9 if kind == "OGG" else 0.999999)


def test_standard_output_gets_wav_or_raw(speak, command, expected, tmp_path):
    assert speak(TEXT, "-o", "-", "--format", "raw").stdout == expected.tobytes()
    (tmp_path / "piped.wav").write_bytes(speak(TEXT, "-o", "-").stdout)
    assert np.array_equal(read_wav(tmp_path / "piped.wav"), expected)
    with (tmp_path / "redirected.wav").open("wb") as file:
        subprocess.run([*command, TEXT, "-o", "-"], stdout=file, check=True)
    speak(TEXT, "-o", tmp_path / "named.wav")
    assert (tmp_path / "redirected.wav").read_bytes() == (tmp_path / "named.wav").read_bytes()


def test_audio_starts_before_the_text_ends_and_stops_with_its_reader(command, tmp_path):
    (tmp_path / "book.txt").write_text(BOOK)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "-f", tmp_path / "book.txt", "-o", "-"], **pipes) as process:
        assert process.stdout.read(100).startswith(b"RIFF")
        process.stdout.close()
        assert process.stderr.read() == b"headrace: The program that was reading the audio has stopped.\n"
    assert process.returncode == 1


@pytest.mark.parametrize("locale", [{"LC_ALL": "C.UTF-8"}, {"LC_ALL": "C", "PYTHONUTF8": "0"}])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_german_has_the_same_phonemes_by_every_route(speak, tmp_path, locale, encoding):
    content = "Süße Äpfel, schön groß.".encode(encoding)
    (tmp_path / "text").write_bytes(content)
    for route in ([content], ["--file", tmp_path / "text"], []):
        result = speak(*route, "--phonemes", "--language", "de", text=content, env=os.environ | locale)
        assert result.stdout.decode() == "zˈyːsə ˈɛpfəl, ʃˈøːn ɡɾˈoːs.\n"
        assert (b"Windows-1252" in result.stderr) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        ([], b"", "text is empty"),
        ([""], b"Hi", "text is empty"),
        (["?!"], b"", "no words"),
        ([], "Grüße ".encode() + b"\xff", "byte 0xFF on line 1"),
        ([b"a\x81"], b"", "byte 0x81"),
        (["--file", "/no/such.txt"], b"", "cannot read /no/such.txt"),
        (["Hi", "--file", "a.txt"], b"", "not allowed with"),
        (["Hi", "--encoding", "klingon"], b"", "no encoding"),
        (["Hi", "--speed", "0"], b"", "from 0.25 to 4"),
        (["Hi", "--voice", "nobody"], b"", "--list-voices"),
        (["Hi", "--device", "cuda:99"], b"", "(?i)cuda"),
        (["Hi", "--out", "a.mp3"], b"", "must end in"),
        (["Hi", "--out", "/no/such/a.wav"], b"", "does not exist"),
        (["Hi", "--out", "-", "--format", "flac"], b"", "can be streamed"),
    ],
)
def test_bad_input_gives_one_line_and_keeps_the_old_file(speak, tmp_path, arguments, text, cause):
    (tmp_path / "a.wav").write_bytes(b"old")
    result = speak("-o", tmp_path / "a.wav", *arguments, text=text)
    (message,) = result.stderr.decode().splitlines()
    assert result.returncode != 0
    assert re.search(cause, message)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_long_text_shows_progress_and_an_interrupt_keeps_the_old_file(command, tmp_path, stop, status):
    (tmp_path / "book.txt").write_text(BOOK)
    (tmp_path / "a.wav").write_bytes(b"old")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with subprocess.Popen(
        [*command, "-f", tmp_path / "book.txt", "-o", tmp_path / "a.wav"],
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Background jobs inherit "ignore".
    ) as process:
        os.close(terminal)
        shown = b""
        while shown.count(b"Speaking") < 2:
            shown += os.read(screen, 1000)
        process.send_signal(stop)
    os.close(screen)
    assert process.returncode == status
    assert (tmp_path / "a.wav").read_bytes() == b"old"
    assert stop == signal.SIGKILL or sorted(os.listdir(tmp_path)) == ["a.wav", "book.txt"]


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg"])
@pytest.mark.parametrize("sentences", [20, 300], ids=["on closing", "on writing"])
def test_a_full_disk_keeps_the_old_file(speak, tmp_path, name, sentences):
    (tmp_path / name).write_bytes(b"old")
    speak(BOOK[: 37 * sentences], "-o", tmp_path / f"whole-{name}", check=True)
    size = (tmp_path / f"whole-{name}").stat().st_size
    room = size - 10 if sentences == 20 else size // 2
    result = speak(
        BOOK[: 37 * sentences],
        "-o",
        tmp_path / name,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert result.returncode == 1
    assert b"Cannot write" in result.stderr
    assert (tmp_path / name).read_bytes() == b"old"


def test_a_replaced_file_keeps_its_link_and_permissions(model, expected, tmp_path):
    (tmp_path / "private.wav").touch(0o600)
    (tmp_path / "link.wav").symlink_to("private.wav")
    Voice(model).save(TEXT, tmp_path / "link.wav")
    assert np.array_equal(read_wav(tmp_path / "private.wav"), expected)
    assert (tmp_path / "private.wav").stat().st_mode & 0o777 == 0o600


def test_the_command_imports_neither_torch_nor_numpy(speak):
    result = speak(TEXT, "-o", "-", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.decode().splitlines()}
    assert "headrace.voice" in imported
    assert not imported & {"torch", "numpy", "huggingface_hub"}


def test_the_installed_cpp_package_speaks_without_python(model, expected, tmp_path):
    if not (ROOT / "build" / "libheadrace.so").exists():
        pytest.skip("needs build/libheadrace.so, which ./test builds")
    prefix, example = tmp_path / "prefix", shutil.copytree(ROOT / "examples" / "speak", tmp_path / "example")
    for step in (
        ["--install", ROOT / "build", "--component", "cpp", "--prefix", prefix],
        ["-G", "Ninja", "-S", example, "-B", example, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", example],
    ):
        subprocess.run(["cmake", *step], check=True)
    assert b"python" not in subprocess.check_output(["readelf", "-d", example / "speak"]).replace(bytes(tmp_path), b"")
    subprocess.run([example / "speak", model, tmp_path / "a.wav"], input=TEXT.encode("utf-16"), check=True)
    assert np.array_equal(read_wav(tmp_path / "a.wav"), expected)
    failure = subprocess.run([example / "speak", model, tmp_path / "a.wav"], input=b"", capture_output=True)
    assert (failure.returncode, failure.stderr) == (1, b"speak: The text is empty, so there is nothing to speak.\n")
