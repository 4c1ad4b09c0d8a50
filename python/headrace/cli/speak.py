"""Speak a text in a Piper or Kokoro voice."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from headrace import UsageError, _core, hub
from headrace.cli import arguments
from headrace.cli.choice import best_device_without_torch
from headrace.cli.output import print_table
from headrace.voice import DEFAULT_VOICE, Voice

_FORMATS = ("wav", "flac", "ogg", "raw")
_STANDARD_STREAM = "-"
# About a minute of speech.
_LONG_TEXT_CHARACTERS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("text", nargs="?", help="what to say (default: standard input)")
    source.add_argument("-f", "--file", help="a text file to read aloud")
    add = parser.add_argument
    add("--encoding", help="of the text, unless it is UTF-8, UTF-16 or Windows-1252, which are recognised")
    add("-o", "--out", metavar="FILE", help="an audio file, or - to stream to standard output (default: headrace.wav)")
    add("--format", choices=_FORMATS, help="raw is 16-bit little-endian (default: by the file's ending, or wav)")
    add(
        "--voice",
        default=DEFAULT_VOICE,
        help=f"a name from --list-voices, a file or a folder (default: {DEFAULT_VOICE})",
    )
    add("--speaker", help="a name or number, for a voice with several")
    add("--language", help="an espeak-ng voice to read the text with (default: the voice's own)")
    add("--speed", type=arguments.number(0.25, 4), default=1, help="from 0.25 to 4 (default: 1)")
    add(
        "--pause",
        type=arguments.number(0, 60),
        default=0,
        help="seconds of silence to add between sentences (default: 0)",
    )
    add("--seed", type=arguments.whole_number(0, 2**64 - 1), default=0, help="default: 0")
    arguments.add_device_option(parser)
    add("--threads", type=arguments.whole_number(1, 1024), help="on the CPU (default: one for each core)")
    add("--tf32", action="store_true", help="let a GPU multiply in TF32, which is faster and less exact")
    add("--phonemes", action="store_true", help="print the phonemes, a line for each sentence, and make no audio")
    add("--list-voices", action="store_true", help="show the voices that can be downloaded by name")


def _list_voices() -> None:
    voices = [(*voice, "Kokoro") for voice in hub.kokoro_voices()]
    try:
        voices += [(*voice, "Piper") for voice in hub.piper_voices()]
    finally:
        rows = [(name, family, language, str(speakers)) for name, language, speakers, family in voices]
        print_table([("voice", "family", "language", "speakers"), *rows])


def _read_text(options: argparse.Namespace) -> str:
    if options.file not in (None, _STANDARD_STREAM):
        try:
            content = Path(os.path.expanduser(options.file)).read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {options.file}: {error.strerror}") from None
    elif options.text not in (None, _STANDARD_STREAM):
        content = os.fsencode(options.text)  # The bytes as they were typed, whatever the locale made of them.
    elif sys.stdin is None:
        raise UsageError("there is no text: give it as an argument, with --file or on standard input")
    else:
        if sys.stdin.isatty():
            print("Type the text, then press Ctrl-D.", file=sys.stderr)
        content = sys.stdin.buffer.read()
    text, encoding = _core.decode_text(content, options.encoding or "")
    if encoding == "Windows-1252" and not options.encoding:
        print("The text is not UTF-8, and is read as Windows-1252; --encoding names another.", file=sys.stderr)
    if not text.strip():
        raise UsageError("the text is empty, so there is nothing to speak")
    return text


def _choose_output(options: argparse.Namespace) -> tuple[Path | None, str]:
    """Returns the file, or None for standard output, and the format."""
    if options.out == _STANDARD_STREAM:
        if options.format in ("flac", "ogg"):
            raise UsageError(f"only wav and raw can be streamed; write {options.format} to a file")
        if os.isatty(1):
            raise UsageError("standard output is a terminal; pipe it to a player, or name a file with --out")
        return None, options.format or "wav"
    name = options.out or f"headrace.{options.format or 'wav'}"
    audio_format = options.format or Path(name).suffix[1:].lower()
    if audio_format not in _FORMATS:
        raise UsageError(f"{name} must end in one of .{', .'.join(_FORMATS)}, unless --format is given")
    try:
        file = arguments.output_file(name)
    except argparse.ArgumentTypeError as error:
        raise UsageError(str(error)) from None
    if options.file and file == Path(os.path.realpath(os.path.expanduser(options.file))):
        raise UsageError(f"{file} is the text itself; name another file with --out")
    return file, audio_format


def _open_voice(options: argparse.Namespace) -> Voice:
    return Voice(
        options.voice,
        speaker=options.speaker,
        language=options.language,
        device=options.device or best_device_without_torch(),
        threads=options.threads,
        allow_tf32=options.tf32,
    )


@contextlib.contextmanager
def _progress_bar(text: str) -> Iterator[Callable[[float], object]]:
    """Yields a function to call with the share that is done."""
    if len(text) < _LONG_TEXT_CHARACTERS or not sys.stderr.isatty():
        yield lambda _share: None
        return
    from tqdm import tqdm

    with tqdm(total=len(text), desc="Speaking", bar_format="{l_bar}{bar}| {elapsed}<{remaining}", leave=False) as bar:
        yield lambda share: bar.update(int(share * len(text)) - bar.n)


def run(options: argparse.Namespace) -> None:
    if options.list_voices:
        return _list_voices()
    if options.phonemes:
        text = _read_text(options)
        sys.stdout.buffer.write(_open_voice(options).phonemes(text).encode() + b"\n")
        return
    file, audio_format = _choose_output(options)
    text = _read_text(options)
    voice = _open_voice(options)
    start = time.perf_counter()
    speech = voice._begin(text, options.speed, options.seed, options.pause, 1)
    if file:
        writer = _core.AudioWriter.to_file(file, audio_format, voice.sample_rate)
    else:
        writer = _core.AudioWriter.to_stream(1, audio_format, voice.sample_rate)
    samples = 0
    with _progress_bar(text) as show:
        while (count := speech.write_next(writer)) is not None:
            samples += count
            show(speech.progress)
    writer.finish()
    if file:
        made = f"{samples / voice.sample_rate:.1f} s of speech at {voice.sample_rate} Hz"
        print(f"{file}: {made}, made in {time.perf_counter() - start:.1f} s on {voice.device}", file=sys.stderr)
