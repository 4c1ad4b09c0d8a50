"""Counts a model's calls in its report, and warns once if any of their work is left to PyTorch."""

import warnings

from headrace.capture.recorder import Recorder
from headrace.capture.tape import Tape
from headrace.errors import HeadraceWarning
from headrace.reporting import Report


class Tally:
    def __init__(self, report: Report, model_name: str) -> None:
        self._report = report
        self._model_name = model_name
        self._has_warned = False

    def plain_call(self, reason: str, warn: bool) -> None:
        self._report.plain_calls += 1
        self._report.notes[f"ran plain: {reason}"] += 1
        if warn:
            self._warn(f"{self._model_name} runs in PyTorch: {reason}")

    def replay(self, tape: Tape) -> None:
        self._count(tape)
        self._report.replays += 1

    def capture(self, recorder: Recorder) -> None:
        self._count(recorder)
        self._report.captures += 1
        if recorder.obstacle is not None:
            self._report.notes[f"not replayed: {recorder.obstacle}"] += 1
        if recorder.fallback_ops:
            self._report.fallback_reasons |= recorder.fallback_reasons
            self._warn(f"in {self._model_name}, PyTorch runs {', '.join(sorted(recorder.fallback_ops))}")

    def _count(self, work: Tape | Recorder) -> None:
        self._report.calls += 1
        self._report.native_ops += work.native_ops
        self._report.fallback_ops.update(work.fallback_ops)

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"Headrace: {what}. The result is right, but slower; the report names all such work."
            warnings.warn(message, HeadraceWarning, stacklevel=2)
