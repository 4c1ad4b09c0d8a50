"""The API where the engine cannot be used. A program that only asks for speed runs plain; the rest is an error."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NoReturn

from headrace.breakdown import Breakdown
from headrace.errors import Error
from headrace.obstacles import warn_once
from headrace.reporting import Report


class StandIns:
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def accelerate(
        self,
        target: Any,
        /,
        *,
        device: object = None,
        memory_budget: object = None,
        replay: bool = True,
        precision: object = None,
    ) -> Any:
        warn_once(self._reason)
        # The caller's inputs will be on that device. For Vulkan they stay where the weights are.
        if device is not None and not str(device).startswith("vulkan"):
            for movable in target if isinstance(target, list | tuple) else [target]:
                movable.to(device)
        return target

    def restore(self, target: Any, /) -> Any:
        return target

    refresh = restore

    def report(self, _target: object, /) -> Report:
        return Report(notes=Counter({f"ran plain: {self._reason}": 1}))

    @contextlib.contextmanager
    def profiling(self, repeats: int = 5) -> Iterator[Breakdown]:
        yield Breakdown()

    def check(self, /, *_args: object, **_kwargs: object) -> NoReturn:
        raise Error(self._reason)

    attention = Comparison = check
