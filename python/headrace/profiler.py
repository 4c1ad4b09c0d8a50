"""`headrace.profiling`: times the kernels of the calls that are made inside it."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from headrace.breakdown import Breakdown, Launch
from headrace.errors import UsageError
from headrace.measure import timed
from headrace.reporting import Report

# Large enough to reach the full rate and to miss the caches, and small enough to fit beside a model.
_PRODUCT_SIDES = {"cuda": 4096, "cpu": 1024}
_COPY_BYTES = 256 << 20
_CEILING_ROUNDS = 3


class _Session:
    def __init__(self, repeats: int) -> None:
        self.breakdown = Breakdown()
        self.device: torch.device | None = None
        self._repeats = repeats
        self._launches: dict[object, list[Launch]] = {}
        self._parts: dict[int, Breakdown] = {}

    def note(self, plan: object, report: Report, device: torch.device, time: Callable[[int], Sequence[Any]]) -> None:
        """Before a run. `time` is called once for each plan, with the count of repeats."""
        if plan not in self._launches:
            self._launches[plan] = [Launch(*row) for row in time(self._repeats)]
        if id(report) not in self._parts:
            report.breakdown = self._parts[id(report)] = Breakdown()
        for breakdown in (self.breakdown, self._parts[id(report)]):
            breakdown.launches += self._launches[plan]
        self.device = device

    def measure_ceilings(self) -> None:
        flops = Counter[str]()
        for launch in self.breakdown.launches:
            flops[launch.dtype] += launch.flops
        if self.device is None or self.device.type not in _PRODUCT_SIDES or not flops.total():
            return
        with contextlib.suppress(torch.OutOfMemoryError):
            rates = _ceilings(self.device, getattr(torch, flops.most_common(1)[0][0]))
            for breakdown in (self.breakdown, *self._parts.values()):
                breakdown.ceiling_flops_per_second, breakdown.ceiling_bytes_per_second = rates


class _ThreadState(threading.local):
    session: _Session | None = None


thread = _ThreadState()


def _ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    def best_seconds(work: Callable[[], object]) -> float:
        count = 10 if device.type == "cuda" or dtype == torch.float32 else 1

        def repeat() -> None:
            for _ in range(count):
                work()

        return min(timed(repeat, device)[1] for _ in range(_CEILING_ROUNDS)) / count

    side = _PRODUCT_SIDES[device.type]
    # Not zeros, which a GPU multiplies at a higher clock rate.
    matrix = torch.randn(side, side, generator=torch.Generator(device).manual_seed(0), dtype=dtype, device=device)
    source, target = torch.ones(2, _COPY_BYTES, dtype=torch.uint8, device=device)
    with torch.autocast(device.type, enabled=False):
        product_seconds = best_seconds(lambda: matrix @ matrix.T)
        if device.type == "cpu" and dtype == torch.float32:
            # MKL, which multiplies, reaches about half the rate on AMD cores that oneDNN does, which convolves.
            picture, filters = matrix.view(1, side, 1, side).permute(0, 3, 1, 2), matrix.view(side, side, 1, 1)
            product_seconds = min(product_seconds, best_seconds(lambda: torch.conv2d(picture, filters)))
    return 2 * side**3 / product_seconds, 2 * _COPY_BYTES / best_seconds(lambda: target.copy_(source))


@contextlib.contextmanager
def profiling(repeats: int = 5) -> Iterator[Breakdown]:
    """Times each kernel that this thread's calls of accelerated models run, backward passes included.

    Yields the breakdown of them all, which is complete at the end; `report` then shows each model's part. Results are
    as usual. Before a plan's first run, each of its kernels is timed alone, as the mean of `repeats` launches.
    """
    if not isinstance(repeats, int) or repeats < 1:
        raise UsageError(f"repeats must be a whole number of 1 or more, not {repeats!r}.")
    outer, session = thread.session, _Session(repeats)
    try:
        thread.session = session
        yield session.breakdown
    finally:
        thread.session = outer
    session.measure_ceilings()
