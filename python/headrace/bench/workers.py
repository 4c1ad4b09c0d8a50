"""New processes that can set some work up, wait, and do it when told."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

_held: list[Callable[[], Any]] = []


def _hold(set_up: Callable[[], Callable[[], Any]]) -> None:
    _held[:] = [set_up()]


def _resume() -> Any:
    return _held[0]()


class Worker(ProcessPoolExecutor):
    """One process. All its work runs on its main thread, which is where torch.compile keeps its CUDA graphs."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))

    def hold(self, set_up: Callable[[], Callable[[], Any]]) -> Future[None]:
        """Starts `set_up` there, and keeps the function that it returns."""
        return self.submit(_hold, set_up)

    def resume(self) -> Any:
        """Calls that function, and waits for its result."""
        return self.submit(_resume).result()
