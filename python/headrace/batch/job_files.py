"""Reads a job file row by row, as cells by column: CSV as spreadsheets save it, JSON Lines, or a prompt a line."""

import csv
import io
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from headrace import UsageError, _core
from headrace.batch.jobs import COLUMNS

_HEAD_BYTES = 1 << 20
_HEAD_LINES = 30
_DELIMITERS = ",;\t|"
# For a table of one column, whose commas a spreadsheet that separates by semicolons leaves bare.
_NO_DELIMITER = "\x1f"
# Around text that was pasted from Markdown.
_FENCE = re.compile(r"```\w*\s*")
_TABLES = (".csv", ".tsv")
_JSON = (".jsonl", ".ndjson", ".json")
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ALIASES = {"text": "prompt", "prompts": "prompt", "negative": "negative_prompt", "guidance_scale": "guidance"}
_ALIASES |= {"cfg": "guidance", "num_inference_steps": "steps", "num_frames": "frames", "file_name": "name"}
_ALIASES |= {"filename": "name"}


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]
    """None of them empty."""
    problem: str | None = None


def _words(title: str) -> str:
    return re.sub(r"[\W_]+", "_", title.casefold()).strip("_")


def _column(title: str) -> str:
    return _ALIASES.get(_words(title), _words(title))


def _row(line: int, cells: Iterable[tuple[str, str]], problem: str | None = None) -> Row:
    filled = {name: re.sub(r"\r\n?", "\n", cell).strip() for name, cell in cells if cell.strip()}
    readable = {name: cell.encode(errors="replace").decode() for name, cell in filled.items()}
    if readable != filled:
        problem = "it holds bytes that are not text in the file's encoding; name that with --encoding"
    return Row(line, readable, problem)


def _records(lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each with its first line. One with a stray quote is None, and takes no later line with it."""
    put_back, taken, number = deque[str](), list[str](), 1

    def feed() -> Iterator[str]:
        while (line := put_back.popleft() if put_back else next(lines, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for record in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield number, record
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            yield number, None
            number += 1
            put_back.extendleft(reversed(taken[1:]))
            taken.clear()


class JobFile:
    """Can be read any number of times, and holds one row at a time."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith(_WORKBOOK_STARTS):
            raise UsageError(f"{path.name} is a workbook or an archive; save its sheet as CSV")
        if len(head) == _HEAD_BYTES:
            end = head.rfind(b"\n")
            head = head[: end - end % 4 if b"\0" in head else end]
        self.encoding = _core.decode_text(head, encoding or "")[1]
        with self._open() as file:
            first_lines = list(islice(self._lines(file), _HEAD_LINES))
        start = "".join(first_lines).lstrip()
        suffix = path.suffix.lower()
        self._is_json = suffix in _JSON or bool(re.match(r'\{\s*"[^"\n]*"\s*:', start))
        if self._is_json and re.match(r"\[|\{\s*\n", start):
            raise UsageError(f"{path.name} is JSON, not JSON Lines; put one object on each line, with no list around")
        self._header = None if self._is_json else self._find_header(first_lines, is_table=suffix in _TABLES)

    def _open(self) -> io.TextIOWrapper:
        try:
            return self.path.open(encoding=self.encoding, errors="surrogateescape", newline="")
        except LookupError:
            raise UsageError(f"Python knows no encoding called {self.encoding}") from None

    def _lines(self, file: io.TextIOWrapper) -> Iterator[str]:
        try:
            # Files that were joined have a byte-order mark at each joint, and DOS programs end one with Ctrl-Z.
            for line in (it.lstrip("\ufeff").rstrip("\x1a") for it in file):
                yield "\n" if _FENCE.fullmatch(line) else line
        except UnicodeError as error:
            raise UsageError(f"{self.path.name} is not whole {self.encoding}: {error}") from None

    def _find_header(self, first_lines: list[str], is_table: bool) -> tuple[int, str, list[str]] | None:
        """The line, delimiter and columns of the record that names the most columns. Titles may stand above it."""
        first_line = next((number for number, line in enumerate(first_lines, 1) if line.strip()), 0)
        records = [(line, it, record) for it in _DELIMITERS for line, record in _records(iter(first_lines), it)]
        best, header = (0, 0), None
        for line, delimiter, record in sorted(records, key=lambda it: it[0]):
            columns = [*map(_column, record or ())]
            known = len({*columns} & {*COLUMNS})
            # A prompt such as "a poster, text, seed" is no header, so plain text and later lines need a clearer sign.
            all_known = known == sum(map(bool, columns))
            if not is_table:
                is_header = (all_known and line == first_line) or (known > 1 and delimiter == "\t")
            else:
                is_header = header is None or header[0] == line or all_known or "prompt" in map(_words, record or ())
            if "prompt" in columns and is_header and (known, len(columns)) > best:
                best, header = (known, len(columns)), (line, delimiter if len(columns) > 1 else _NO_DELIMITER, columns)
        if header is None and is_table:
            raise UsageError(
                f"{self.path.name} has no header with a column called prompt or text. Add one, or for a plain list of "
                "prompts, end the file's name in .txt"
            )
        if twice := header and next((it for it in COLUMNS if header[2].count(it) > 1), None):
            raise UsageError(f"{self.path.name} has two columns for the {twice}; rename one")
        return header

    def __iter__(self) -> Iterator[Row]:
        with self._open() as file:
            lines = self._lines(file)
            if self._header:
                yield from _table_rows(lines, *self._header)
                return
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield _json_row(number, line) if self._is_json else _row(number, [("prompt", line)])


def _table_rows(lines: Iterator[str], header_line: int, delimiter: str, columns: list[str]) -> Iterator[Row]:
    while not columns[-1]:
        columns = columns[:-1]
    for line, record in _records(lines, delimiter):
        if line <= header_line:
            continue
        if record is None:
            yield Row(line, {}, 'a quote is not closed, or has text after it; inside quotes, write a quote as ""')
        elif any(map(str.strip, record)) and [*map(_column, record[: len(columns)])] != columns:
            problem = (
                f"it has more cells than the header's {len(columns)}; put quotes around any that holds {delimiter!r}"
            )
            is_too_long = any(map(str.strip, record[len(columns) :]))
            yield _row(line, zip(columns, record, strict=False), problem if is_too_long else None)


def _json_row(line: int, text: str) -> Row:
    try:
        entries = json.loads(text, parse_float=str, parse_int=str)
    except (ValueError, RecursionError) as error:
        return Row(line, {}, f"it is not JSON: {getattr(error, 'msg', 'too deeply nested')}")
    if isinstance(entries, str):
        return _row(line, [("prompt", entries)])
    if not isinstance(entries, dict):
        return Row(line, {}, 'it is not an object such as {"prompt": "a cat"}')
    cells = [(_column(name), value) for name, value in entries.items() if value is not None]
    return _row(line, ((name, it if isinstance(it, str) else json.dumps(it)) for name, it in cells), _odd_entry(cells))


def _odd_entry(cells: list[tuple[str, object]]) -> str | None:
    names = [name for name, _ in cells]
    for name, value in cells:
        if name in COLUMNS and not isinstance(value, str):
            return f"its {name} is neither text nor a number"
        if name in COLUMNS and names.count(name) > 1:
            return f"it has two entries for the {name}"
    return None
