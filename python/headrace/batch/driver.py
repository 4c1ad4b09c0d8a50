"""Runs a batch: enters its rows, has them made here or on Ray, and lists what became of each."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path

from tqdm import tqdm

from headrace import Error, UsageError
from headrace.batch import listings
from headrace.batch.cluster import results_on_ray
from headrace.batch.job_files import JobFile
from headrace.batch.jobs import Job, Order
from headrace.batch.ledger import Ledger
from headrace.batch.makers import Maker, attempt


def _results_here(ledger: Ledger, open_maker: Callable[[], Maker]) -> Generator[tuple[Job, bytes | str], None, None]:
    maker, group = open_maker(), None
    while job := ledger.take(group):
        group = job.group
        yield job, attempt(maker, job)


def _complain(jobs: JobFile, line: int, problem: str) -> None:
    tqdm.write(f"{jobs.path.name}, line {line}: {problem}", sys.stderr)


def _enter_rows(jobs: JobFile, order: Order, ledger: Ledger) -> None:
    for row in jobs:
        try:
            problem = row.problem or ledger.add(order.job(row.line, row.cells))
        except UsageError as error:
            problem = str(error)
        if problem:
            ledger.add_failed(row.line, row.cells.get("prompt", ""), problem)
            _complain(jobs, row.line, problem)


def _make_rows(jobs: JobFile, order: Order, ledger: Ledger, open_maker: Callable[[], Maker], ray: str | None) -> None:
    if not (count := ledger.count_waiting()):
        return
    if ray is None:
        results = _results_here(ledger, open_maker)
    else:
        results = results_on_ray(ledger, open_maker, ray, wants_gpus=order.device != "cpu")
    with contextlib.closing(results):
        for job, result in tqdm(results, f"Making {order.kind}", count, leave=False, unit="row", disable=None):
            if isinstance(result, bytes):
                ledger.store(job, result)
            else:
                ledger.fail(job, result)
                _complain(jobs, job.line, result)


def run_batch(
    jobs: JobFile, order: Order, folder: Path, open_maker: Callable[[], Maker], ray: str | None = None
) -> Counter[str]:
    """Returns how many rows have each status. `ray` is a cluster's address, or empty for one on this machine."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Ledger(folder)) as ledger:
        manifest = folder / listings.MANIFEST
        if ledger.is_in_the_way(manifest.name) or (manifest.exists() and manifest.samefile(jobs.path)):
            raise Error(f"{manifest} would be overwritten; move it, or name another folder")
        _enter_rows(jobs, order, ledger)
        try:
            _make_rows(jobs, order, ledger, open_maker, ray)
        finally:
            listings.write_manifest(ledger, order.kind)
            if order.kind == "pictures":
                listings.write_contact_sheet(ledger)
        return Counter(entry.status for entry in ledger.entries())
