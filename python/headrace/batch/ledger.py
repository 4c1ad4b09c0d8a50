"""The rows that wait, and the files that are made, in an SQLite file in the output folder: no row stays in memory."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from headrace import Error
from headrace.batch.jobs import Job
from headrace.cli.output import PARTIAL_FILES, write_atomically

FILE = ".batch.sqlite"
_FORMAT = 1
# `made` is kept from run to run. A file is entered with no key before it is written, and so is known to be ours.
_TABLES = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA user_version = {_FORMAT};
    CREATE TABLE IF NOT EXISTS made (file TEXT PRIMARY KEY, key TEXT) WITHOUT ROWID;
    CREATE TEMP TABLE rows (
        line INTEGER PRIMARY KEY, status TEXT, prompt TEXT, settings TEXT, file TEXT COLLATE NOCASE, key TEXT,
        load TEXT, size TEXT, error TEXT
    );
    CREATE INDEX by_file ON rows (file);
    CREATE INDEX waiting ON rows (load, size, line) WHERE status = 'waiting';
"""


@dataclass(frozen=True)
class Entry:
    line: int
    status: str
    """One of "made", "kept" from an earlier run or row, "failed", and "waiting" if the run was cut short."""
    prompt: str
    settings: dict[str, object]
    file: str
    error: str


class Ledger:
    def __init__(self, folder: Path) -> None:
        """Holds the folder until `close`."""
        self.folder = folder
        self._database = sqlite3.connect(folder / FILE, timeout=0, isolation_level=None)
        try:
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            if self._database.execute("PRAGMA user_version").fetchone()[0] > _FORMAT:
                raise Error(f"{folder} was made by a later Headrace; upgrade, or name another folder")
            self._database.executescript(_TABLES)
        except sqlite3.Error as error:
            if "locked" in str(error):
                raise Error(f"another batch is writing to {folder}") from None
            raise Error(f"cannot use {folder / FILE} ({error}); name another folder") from None
        with os.scandir(folder) as entries:  # Path.glob would hold the whole listing.
            leftovers = [entry.path for entry in entries if fnmatchcase(entry.name, PARTIAL_FILES)]
        for leftover in leftovers:
            Path(leftover).unlink()

    def close(self) -> None:
        self._database.close()

    def _one(self, query: str, *values: object) -> tuple[object, ...] | None:
        found: tuple[object, ...] | None = self._database.execute(query, values).fetchone()
        return found

    def is_in_the_way(self, file: str) -> bool:
        """It exists, and no batch made it."""
        return os.path.lexists(self.folder / file) and not self._one("SELECT 1 FROM made WHERE file = ?", file)

    def claim(self, file: str) -> None:
        self._database.execute("REPLACE INTO made VALUES (?, NULL)", (file,))

    def add(self, job: Job) -> str | None:
        """Returns why the row cannot be made, if so, and then leaves it to `add_failed`."""
        if twin := self._one("SELECT line, key, file FROM rows WHERE file = ? LIMIT 1", job.file):
            if twin[1:] != (job.key, job.file):
                return f"line {twin[0]} has the name {twin[2]} too"
            status = "twin"
        elif self.is_in_the_way(job.file):
            return f"{job.file} is there already, and no batch made it"
        else:
            is_made = self._one("SELECT 1 FROM made WHERE file = ? AND key = ?", job.file, job.key)
            status = "kept" if is_made and (self.folder / job.file).is_file() else "waiting"
        values = (job.line, status, job.prompt, json.dumps(job.settings), job.file, job.key, job.group)
        self._database.execute(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, '')", (*values, str(job.settings.get("size")))
        )
        return None

    def add_failed(self, line: int, prompt: str, error: str) -> None:
        query = "INSERT INTO rows (line, status, prompt, settings, error) VALUES (?, 'failed', ?, '{}', ?)"
        self._database.execute(query, (line, prompt, error))

    def count_waiting(self) -> int:
        count: int = self._database.execute("SELECT count(*) FROM rows WHERE status = 'waiting'").fetchone()[0]
        return count

    def take(self, group: str | None, others_groups: Collection[str] = ()) -> Job | None:
        """A row of the worker's present group; else of one that no other worker has loaded; else any."""
        others = ", ".join("?" * len(others_groups))
        for condition, values in (("load = ?", [group]), (f"load NOT IN ({others})", [*others_groups]), ("1", [])):
            query = f"SELECT line, prompt, settings, file, key FROM rows WHERE status = 'waiting' AND {condition}"
            if found := self._database.execute(f"{query} ORDER BY load, size, line LIMIT 1", values).fetchone():
                line, prompt, settings, file, key = found
                job = Job(line, prompt, json.loads(settings), file, key)
                self._mark(job, "taken")
                return job
        return None

    def put_back(self, job: Job) -> None:
        self._mark(job, "waiting")

    def store(self, job: Job, content: bytes) -> None:
        self.claim(job.file)
        write_atomically(self.folder / job.file, content)
        self._database.execute("UPDATE made SET key = ? WHERE file = ?", (job.key, job.file))
        self._mark(job, "made")

    def fail(self, job: Job, error: str) -> None:
        self._mark(job, "failed", error)

    def _mark(self, job: Job, status: str, error: str = "") -> None:
        self._database.execute("UPDATE rows SET status = ?, error = ? WHERE line = ?", (status, error, job.line))

    def entries(self) -> Iterator[Entry]:
        """In the job file's order. A row that repeats an earlier one shares its outcome."""
        query = """
            SELECT own.line, own.status, coalesce(first.status, own.status), own.prompt, own.settings, own.file,
                   coalesce(first.error, own.error)
            FROM rows own LEFT JOIN rows first
                ON own.status = 'twin' AND first.line = (SELECT min(line) FROM rows WHERE file = own.file)
            ORDER BY own.line
        """
        for line, own, status, prompt, settings, file, error in self._database.execute(query):
            status = "waiting" if status == "taken" else "kept" if (own, status) == ("twin", "made") else status
            yield Entry(line, status, prompt, json.loads(settings), file if status in ("made", "kept") else "", error)
