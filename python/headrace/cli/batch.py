"""Make pictures, videos or speech, one for each row of a file."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

from headrace import Error, UsageError
from headrace.batch.job_files import JobFile
from headrace.batch.jobs import COLUMNS, FORMATS_OF, PARSERS, SETTINGS_OF, Order, located
from headrace.cli import arguments, models
from headrace.voice import DEFAULT_VOICE

_DEFAULTS = {"seed": 0, "voice": DEFAULT_VOICE, "fps": 24}
_MODELS = {"pictures": models.DEFAULT, "videos": models.WAN}
_SETTINGS = [name for name in COLUMNS if any(name in settings for settings in SETTINGS_OF.values())]
_MOST_COLUMNS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("jobs", type=arguments.input_file, help="CSV with a header, JSON Lines, or a prompt on each line")
    add("-o", "--out", type=Path, required=True, metavar="DIR", help="a rerun makes only what it lacks")
    add("--make", choices=SETTINGS_OF, help="default: speech with a voice, videos with frames, else pictures")
    add("--model", metavar="ID_OR_FOLDER", help=f"default: {models.DEFAULT}, or for videos {models.WAN}")
    add("--format", choices=[it for formats in FORMATS_OF.values() for it in formats], help="default: png, mp4 or wav")
    add("--encoding", help="of the file, unless it is UTF-8, UTF-16 or Windows-1252, which are recognised")
    add("--ray", nargs="?", const="", metavar="ADDRESS", help="run on this Ray cluster, or on all this machine's GPUs")
    arguments.add_device_option(parser)
    group = parser.add_argument_group("for the rows that have no such column, or leave it empty")
    for name in _SETTINGS:
        group.add_argument(f"--{name.replace('_', '-')}", type=PARSERS.get(name, arguments.prompt))


def _columns_of(jobs: JobFile) -> set[str]:
    columns: set[str] | None = None
    for row in jobs:
        columns = columns or set()
        columns.update(row.cells if len(columns) < _MOST_COLUMNS else ())
    if columns is None:
        raise UsageError(f"{jobs.path.name} has no rows")
    return columns


def _order(options: argparse.Namespace, columns: set[str]) -> Order:
    given = {name: value for name in _SETTINGS if (value := getattr(options, name)) is not None}
    named = columns | given.keys()
    kind = options.make or ("speech" if "voice" in named else "videos" if "frames" in named else "pictures")
    used = SETTINGS_OF[kind]
    unused = [name for name in given if name not in used] + (["model"] if options.model and kind == "speech" else [])
    if unused:
        raise UsageError(f"--{unused[0].replace('_', '-')} is not for {kind}; --make chooses what to make")
    if options.format and options.format not in FORMATS_OF[kind]:
        raise UsageError(f"{kind} can be {', '.join(FORMATS_OF[kind])}, not {options.format}")
    if options.ray is not None and ":" in (options.device or ""):
        raise UsageError("Ray gives each worker its own GPU, so --device takes no number with --ray")
    if ignored := columns - {"prompt", "name", *used, *(("width", "height") if "size" in used else ())}:
        titles = ", ".join(sorted(name or "one with no title" for name in ignored))
        print(f"These columns are not used for {kind}: {titles}.", file=sys.stderr)
    model = options.model or _MODELS.get(kind)
    model = located(model, Path())[0] if model and model != models.EMBEDDED else model
    defaults = {name: value for name, value in _DEFAULTS.items() if name in used} | given
    return Order(kind, options.format or FORMATS_OF[kind][0], model, options.device, defaults, options.jobs.parent)


def run(options: argparse.Namespace) -> None:
    from headrace.batch.driver import run_batch
    from headrace.batch.listings import MANIFEST
    from headrace.batch.makers import open_maker

    located.cache_clear()
    jobs = JobFile(options.jobs, options.encoding)
    if jobs.encoding == "Windows-1252" and not options.encoding:
        print("The file is not UTF-8, and is read as Windows-1252; --encoding names another.", file=sys.stderr)
    order, folder = _order(options, _columns_of(jobs)), Path(os.path.expanduser(options.out))
    counts = run_batch(jobs, order, folder, partial(open_maker, order), options.ray)
    print(f"{counts['made']} made, {counts['kept']} there already, {counts['failed']} failed: {folder / MANIFEST}")
    if counts["failed"]:
        raise Error(f"{counts['failed']} of {counts.total()} rows failed; a rerun tries only those")
