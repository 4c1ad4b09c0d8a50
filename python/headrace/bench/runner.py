"""Runs rows, each experiment in a new process: it starts clean, and its crash stops no other."""

import importlib
import multiprocessing
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from headrace import Error
from headrace.bench.experiments import BREAKDOWNS, Measurements
from headrace.bench.rows import Experiment, Row, Target
from headrace.breakdown import Breakdown

_CPU_THREADS = 2


@dataclass(frozen=True)
class Figure:
    title: str
    reach: str
    verdict: str
    """One of "met", "missed", "failed", or "skipped:" and why."""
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


def _prepare_process() -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # First calls must not profit from kernels cached on disk.
    importlib.import_module("diffusers.models.unets.unet_2d_condition")
    importlib.import_module("diffusers.models.autoencoders.autoencoder_kl")


def _conduct(experiment: Experiment, device: str) -> Measurements:
    if device == "cpu":
        torch.set_num_threads(_CPU_THREADS)
    with torch.no_grad():
        return experiment(torch.device(device))


def _conduct_and_profile(experiment: Experiment, device: str, profiles: bool) -> tuple[Measurements, list[Breakdown]]:
    breakdowns: list[Breakdown] = []
    if profiles:
        BREAKDOWNS.set(breakdowns)
    return _conduct(experiment, device), breakdowns


def _figure(target: Target, measurements: Measurements) -> Figure:
    value = target.value(measurements)
    verdict = "met" if target.is_met(value) else "missed"
    sides = target.sides.format_map(measurements)
    return Figure(target.title, target.reach, verdict, value, f"{value:.2f}{target.unit}", sides)


def _run_row(row: Row, processes: Sequence[ProcessPoolExecutor], profiles: bool) -> Outcome:
    if not _can_run(row):
        verdict = f"skipped: no {row.needs if _has_device(row) else 'GPU'}"
        return Outcome(row.name, [Figure(target.title, target.reach, verdict) for target in row.targets], {})
    start = time.monotonic()
    measurements: Measurements = {}
    breakdowns: list[Breakdown] = []
    try:
        for experiment, process in zip(row.experiments, processes, strict=True):
            with process:  # Waits for it to end, so that the next finds the GPU empty.
                measured, profiled = process.submit(_conduct_and_profile, experiment, row.device, profiles).result()
            measurements |= measured
            breakdowns += profiled
        figures = [_figure(target, measurements) for target in row.targets]
    except Exception as error:
        figures = [Figure(target.title, target.reach, "failed") for target in row.targets]
        return Outcome(row.name, figures, measurements, time.monotonic() - start, f"{type(error).__name__}: {error}")
    return Outcome(row.name, figures, measurements, time.monotonic() - start, breakdowns=breakdowns)


def run(rows: Sequence[Row], profiles: bool = False) -> Iterator[Outcome]:
    """Yields each row's outcome as it ends."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = [
            [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in row.experiments if _can_run(row)]
            for row in rows
        ]
        # Imports take longer than most experiments, so all processes do theirs at once, before any timing.
        wait([process.submit(_prepare_process) for group in processes for process in group])
        for row, group in zip(rows, processes, strict=True):
            yield _run_row(row, group, profiles)
