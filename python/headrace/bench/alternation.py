"""Times two sides that cannot share a process, call by call in turns, so that both see the same host."""

import math
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from headrace.bench.workers import Worker

TimedCall = Callable[[], float]
"""Returns its own seconds."""


def alternate(set_ups: Mapping[str, Callable[[], TimedCall]], rounds: int) -> dict[str, list[float]]:
    """Each side's seconds, round by round. Each set-up runs in a new process, which then makes that side's calls."""
    with ExitStack() as stack:
        workers = {side: stack.enter_context(Worker()) for side in set_ups}
        for started in [workers[side].hold(set_up) for side, set_up in set_ups.items()]:
            started.result()
        # Cores differ in speed from moment to moment, so the launching threads share one. Others stay where they are.
        core = max(os.sched_getaffinity(0))
        for worker in workers.values():
            worker.submit(os.sched_setaffinity, 0, {core}).result()
        seconds: dict[str, list[float]] = {side: [] for side in set_ups}
        for _ in range(rounds):
            for side, worker in workers.items():
                seconds[side].append(worker.resume())
    return seconds


def paired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float]:
    """The median of the rounds' ratios, and the ends of its 95% interval by the sign test."""
    ratios = sorted(one / other for one, other in zip(ours, theirs, strict=True))
    outside = max(math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2) - 1, 0)
    return statistics.median(ratios), ratios[outside], ratios[-1 - outside]
