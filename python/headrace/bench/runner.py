"""Runs rows, each experiment in a new process: it starts clean, and its crash stops no other."""

import importlib
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

from headrace import Error
from headrace.bench.experiments import BREAKDOWNS, Measurements
from headrace.bench.rows import Experiment, Row, Target
from headrace.bench.stages import Room, Staged
from headrace.bench.workers import Worker
from headrace.breakdown import Breakdown

_CPU_THREADS = 2


@dataclass(frozen=True)
class Figure:
    title: str
    reach: str
    verdict: str
    """One of "met", "missed", "reported", "failed", or "skipped:" and why."""
    value: float | None = None
    measured: str = "-"
    sides: str = "-"


@dataclass(frozen=True)
class Outcome:
    row: str
    figures: list[Figure]
    measurements: Measurements
    seconds: float = 0.0
    error: str | None = None
    breakdowns: list[Breakdown] = field(default_factory=list)

    def summary(self) -> str:
        figures = (f"{figure.sides} ({figure.verdict})" for figure in self.figures)
        return f"{self.row}, {self.seconds:.0f} s: {self.error or '; '.join(figures)}"


def _has_device(row: Row) -> bool:
    return row.device == "cpu" or torch.cuda.is_available()


def _can_run(row: Row) -> bool:
    return _has_device(row) and (not row.needs or row.needs in os.environ)


def select(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    """Returns the rows with these names or devices, or all of them."""
    known = [*(row.name for row in rows), *sorted({row.device for row in rows})]
    if unknown := [name for name in names if name not in known]:
        raise Error(f"there is no row called {unknown[0]}; choose from {', '.join(known)}")
    named = [row for row in rows if row.name in names or row.device in names]
    if not all(map(_has_device, named)):
        raise Error("these rows need an NVIDIA GPU, and PyTorch sees none; `headrace bench cpu` needs no GPU")
    return named or list(rows)


def describe_machine() -> dict[str, str]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "CPU": processor[1] if processor else platform.machine(),
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "torch": torch.__version__,
        "diffusers": metadata.version("diffusers"),
    }


def _prepare_process(scratch: Path) -> None:
    # First calls must not profit from kernels cached on disk, be they the driver's or torch.compile's.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[name] = str(scratch / str(os.getpid()) / name.lower())
    importlib.import_module("diffusers.models.unets.unet_2d_condition")
    importlib.import_module("diffusers.models.autoencoders.autoencoder_kl")


def _set_up(experiment: Experiment, device: str, profiles: bool) -> Callable[[], tuple[Measurements, list[Breakdown]]]:
    """Does what need not have the machine to itself, and returns the rest."""
    if device == "cpu":
        torch.set_num_threads(_CPU_THREADS)
    torch.set_grad_enabled(False)
    place = torch.device(device)
    measure = experiment.set_up(place) if isinstance(experiment, Staged) else partial(experiment, place)
    breakdowns: list[Breakdown] = []
    if profiles:
        BREAKDOWNS.set(breakdowns)
    return lambda: (measure(), breakdowns)


def _figure(target: Target, measurements: Measurements) -> Figure:
    value = target.value(measurements)
    verdict = "reported" if target.bound is None else "met" if target.is_met(value) else "missed"
    sides = target.sides.format_map(measurements)
    return Figure(target.title, target.reach, verdict, value, f"{value:.2f}{target.unit}", sides)


def waves(rows: Sequence[Row], room_on: Callable[[str], Room]) -> list[list[Row]]:
    """The rows in order, with neighbours together if their set-ups are staged and fit the machine side by side."""

    def fit_together(wave: Sequence[Row]) -> bool:
        staged = [it for row in wave for it in row.experiments if isinstance(it, Staged)]
        return (
            len(staged) == sum(len(row.experiments) for row in wave)
            and all(_can_run(row) and row.device == wave[0].device for row in wave)
            and room_on(wave[0].device).fits(staged)
        )

    found: list[list[Row]] = []
    for row in rows:
        if found and fit_together([*found[-1], row]):
            found[-1].append(row)
        else:
            found.append([row])
    return found


def _measure_row(row: Row, set_ups: Sequence[tuple[Worker, Future[None]]]) -> Outcome:
    if not _can_run(row):
        verdict = f"skipped: no {row.needs if _has_device(row) else 'GPU'}"
        return Outcome(row.name, [Figure(target.title, target.reach, verdict) for target in row.targets], {})
    start = time.monotonic()
    measurements: Measurements = {}
    breakdowns: list[Breakdown] = []
    try:
        for worker, set_up in set_ups:
            with worker:  # Waits for it to end, so that the next finds its memory free.
                set_up.result()
                measured, profiled = worker.resume()
            measurements |= measured
            breakdowns += profiled
        figures = [_figure(target, measurements) for target in row.targets]
    except Exception as error:
        figures = [Figure(target.title, target.reach, "failed") for target in row.targets]
        return Outcome(row.name, figures, measurements, time.monotonic() - start, f"{type(error).__name__}: {error}")
    return Outcome(row.name, figures, measurements, time.monotonic() - start, breakdowns=breakdowns)


def _start(worker: Worker, experiment: Experiment, device: str, profiles: bool) -> Future[None]:
    try:
        return worker.hold(partial(_set_up, experiment, device, profiles))
    except BrokenExecutor as error:  # It died while it waited, which fails its own row only.
        failed: Future[None] = Future()
        failed.set_exception(error)
        return failed


def run(rows: Sequence[Row], profiles: bool = False, say: Callable[[str], object] = print) -> Iterator[Outcome]:
    """Yields each row's outcome as it ends. While one is measured, every other process is idle."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-bench-")))
        workers = {row.name: [stack.enter_context(Worker()) for _ in row.experiments if _can_run(row)] for row in rows}
        # Imports take longer than most experiments, so all processes do theirs at once, before any timing.
        wait([worker.submit(_prepare_process, scratch) for group in workers.values() for worker in group])
        for wave in waves(rows, Room.on):
            start = time.monotonic()
            set_ups = {
                row.name: [
                    (worker, _start(worker, experiment, row.device, profiles))
                    for worker, experiment in zip(workers[row.name], row.experiments, strict=False)
                ]
                for row in wave
            }
            wait([set_up for group in set_ups.values() for _, set_up in group])
            if _can_run(wave[0]) and isinstance(wave[0].experiments[0], Staged):
                say(f"set up in {time.monotonic() - start:.0f} s: {', '.join(set_ups)}")
            for row in wave:
                yield _measure_row(row, set_ups[row.name])
