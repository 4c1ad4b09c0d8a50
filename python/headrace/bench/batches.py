"""What Ray costs a batch, and what its driver holds."""

import hashlib
import resource
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from headrace import Error, embedded
from headrace.batch.driver import run_batch
from headrace.batch.job_files import JobFile
from headrace.batch.jobs import Order
from headrace.bench.experiments import Measurements
from headrace.bench.rows import Row, Target


def ray_overhead(count: int, steps: int, rounds: int, device: torch.device) -> Measurements:
    """The embedded model's pictures from the real command: the time from one file to the next, and to the first.

    The sides take turns, since a machine's speed drifts by more than the overhead.
    """
    seconds, pictures = defaultdict[str, list[float]](list), set()
    with TemporaryDirectory() as name:
        jobs = Path(name, "jobs.csv")
        jobs.write_text("prompt;seed\n" + "".join(f"{embedded.EXAMPLE_PROMPT};{seed}\n" for seed in range(count)))
        for turn, (side, options) in enumerate([("here", []), ("ray", ["--ray"])] * rounds):
            command = [sys.executable, "-m", "headrace", "batch", str(jobs), f"--out={name}/{turn}", *options]
            start = time.time()
            subprocess.run([*command, "--model=embedded", f"--steps={steps}", f"--device={device}"], check=True)
            files = sorted(Path(name, str(turn)).glob("*.png"))
            times = sorted(file.stat().st_mtime for file in files)
            seconds[f"{side}_row_s"] += (later - earlier for earlier, later in pairwise(times))
            seconds[f"{side}_first_s"].append(times[0] - start)
            pictures.add(tuple(hashlib.sha256(file.read_bytes()).digest() for file in files))
    if len(pictures) > 1:
        raise Error("the pictures from Ray are not those from one process")
    return {figure: statistics.median(values) for figure, values in seconds.items()}


def driver_memory(count: int, _device: torch.device) -> Measurements:
    """This process's peak while it drives Ray through rows whose files only repeat their prompts."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "jobs.txt").open("w") as file:
            file.writelines(f"{embedded.EXAMPLE_PROMPT}, number {number}\n" for number in range(count))
        order = Order("pictures", "png", None, "cpu", {"seed": 0}, folder)
        statuses = run_batch(
            JobFile(folder / "jobs.txt"), order, folder / "out", lambda: lambda job: job.prompt.encode(), ""
        )
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Removing the folder lists it whole.
    if statuses["made"] != count:
        raise Error(f"only {statuses['made']} of {count} rows were made")
    return {f"mib_{count}": peak_mib}


ROWS = (
    Row(
        "batch-ray",
        "cpu",
        (partial(ray_overhead, 10, 160, 4),),
        (
            Target(
                "a row on Ray, against in-process",
                lambda m: m["ray_row_s"] / m["here_row_s"],
                "x",
                "at most",
                1.05,
                "in-process {here_row_s:.2f}, Ray {ray_row_s:.2f} s; "
                "first file {here_first_s:.0f} and {ray_first_s:.0f} s",
            ),
        ),
    ),
    Row(
        "batch-memory",
        "cpu",
        (partial(driver_memory, 10_000), partial(driver_memory, 100_000)),
        (
            Target(
                "the driver's peak at 100,000 rows, against 10,000",
                lambda m: m["mib_100000"] / m["mib_10000"],
                "x",
                "at most",
                1.02,
                "{mib_10000:.0f} and {mib_100000:.0f} MiB",
            ),
        ),
    ),
)
