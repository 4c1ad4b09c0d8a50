"""Splits a training loop's time into Headrace's and the rest, on the device's own clock and with no waiting."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from headrace.reporting import Report


class _HostEvent:
    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later._seconds - self._seconds) * 1000


def _now(device: torch.device) -> Any:
    if device.type != "cuda":
        return _HostEvent()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


class Timeline:
    """Every accelerated model's work counts as inside. Nothing is measured until some model has been trained."""

    def __init__(self) -> None:
        self._reports: weakref.WeakValueDictionary[int, Report] = weakref.WeakValueDictionary()
        self._spans: deque[tuple[torch.device, Any, Any]] = deque()
        self._last_ends: dict[torch.device, Any] = {}
        self._lock = threading.Lock()

    def follow(self, report: Report) -> None:
        with self._lock:
            if not self._reports:
                self._spans.clear()
                self._last_ends.clear()
            self._reports[id(report)] = report

    def inside(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        return self._span(device) if self._reports else contextlib.nullcontext()

    @contextlib.contextmanager
    def _span(self, device: torch.device) -> Iterator[None]:
        start = _now(device)
        yield
        with self._lock:
            self._spans.append((device, start, _now(device)))
        self.settle()

    def settle(self) -> None:
        """Adds to the reports the spans that the device has finished."""
        with self._lock:
            while self._spans and self._spans[0][2].query():
                device, start, end = self._spans.popleft()
                inside_ms = start.elapsed_time(end)
                gap_ms = self._last_ends.get(device, start).elapsed_time(start)
                self._last_ends[device] = end
                for report in self._reports.values():
                    report.inside_seconds += inside_ms / 1000
                    report.outside_seconds += max(gap_ms, 0) / 1000


TIMELINE = Timeline()
