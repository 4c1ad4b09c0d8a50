"""Spreads a batch over a Ray cluster: one warm worker for each GPU, or where there is none, for each machine."""

import contextlib
import os
import site
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace import Error
from headrace.batch.jobs import Job
from headrace.batch.ledger import Ledger
from headrace.batch.makers import Maker, attempt
from headrace.cli.models import summary

# One row runs while the next waits, so a worker never idles during the trip to the driver.
_ROWS_IN_FLIGHT = 2
_ATTEMPTS = 3
_PATIENCE_SECONDS = 60
# For a Ray of our own, where the user has set none. An idle process that wakes stalls a CPU worker's whole pool.
_QUIET_RAY = {
    "RAY_worker_niceness": "0",  # Otherwise workers yield to every other process.
    "RAY_enable_worker_prestart": "0",  # Otherwise each core gets a spare worker, which wakes 100 times a second.
    "RAY_prestart_worker_first_driver": "0",
}


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def private_ray_environment() -> Iterator[None]:
    """Ray, if imported and started inside, keeps to loopback, reports no usage and asks no cloud what it is."""
    with tempfile.TemporaryDirectory() as home:
        # Its head asks the clouds' metadata servers unless this file names a provider, even with reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        switches = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with _environment(HOME=home, PYTHONUSERBASE=site.getuserbase(), **switches):
            yield


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        if not address:
            stack.enter_context(private_ray_environment())
            stack.enter_context(_environment(**{**_QUIET_RAY, **os.environ}))
        try:
            import ray
        except ImportError:
            raise Error("--ray needs Ray: pip install 'headrace[ray]'") from None
        stack.callback(ray.shutdown)
        try:
            own = {} if address else {"include_dashboard": False}
            ray.init(address or "local", logging_level="ERROR", **own)
        except Exception as error:  # By the kind of address: ConnectionError, ValueError or RuntimeError.
            raise Error(f"cannot {'reach Ray at ' + address if address else 'start Ray'}: {summary(error)}") from error
        yield ray


class _Actor:
    def open(self, open_maker: Callable[[], Maker], home: str | None) -> str | None:
        """Returns why it cannot work, if so."""
        if home:
            os.environ["HOME"] = home
        try:
            self._maker = open_maker()
        except Exception as error:
            return summary(error)
        return None

    def make(self, job: Job) -> bytes | str:
        return attempt(self._maker, job)


@dataclass
class _Worker:
    needs: dict[str, Any]
    actor: Any = None
    calls: deque[tuple[Any, Job | None]] = field(default_factory=deque)
    """In the order in which they end. The one with no job loads the model."""
    group: str | None = None
    failed_starts: int = 0

    @property
    def is_ready(self) -> bool:
        return not self.calls or self.calls[0][1] is not None


def _places(ray: Any, wants_gpus: bool) -> list[dict[str, Any]]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpus = [(node, "num_gpus", 1) for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
    cpus = [(node, "num_cpus", count) for node in nodes if (count := int(node["Resources"].get("CPU", 0)))]
    return [
        {"num_cpus": 0, resource: count, "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], True)}
        for node, resource, count in (gpus if gpus and wants_gpus else cpus)
    ]


class _Dispatcher:
    def __init__(self, ray: Any, ledger: Ledger, start: Callable[[_Worker], None], workers: list[_Worker]) -> None:
        self._ray = ray
        self._ledger = ledger
        self._start = start
        self._workers = workers
        self._deaths = Counter[int]()
        # The lines of rows that were with a worker when it died. From then on each has a worker to itself.
        self._suspects = set[int]()

    def results(self) -> Iterator[tuple[Job, bytes | str]]:
        left = self._ledger.count_waiting()
        for worker in self._workers:
            self._start(worker)
        while left:
            self._fill_queues()
            owners = {worker.calls[0][0]: worker for worker in self._workers if worker.calls}
            ended, _ = self._ray.wait([*owners], timeout=_PATIENCE_SECONDS)
            if not ended and not any(worker.is_ready for worker in self._workers):
                print("No worker is ready yet: each is loading its model, or waiting for room.", file=sys.stderr)
            if ended and (result := self._collect(owners[ended[0]])):
                left -= 1
                yield result

    def _fill_queues(self) -> None:
        for depth in range(_ROWS_IN_FLIGHT):
            for worker in self._workers:
                if worker.is_ready and len(worker.calls) <= depth:
                    others = {it.group for it in self._workers if it.group}
                    if (job := self._ledger.take(worker.group, others)) is None:
                        return
                    company = [it for _, it in worker.calls if it is not None]
                    if company and any(it.line in self._suspects for it in (job, *company)):
                        self._ledger.put_back(job)
                        continue
                    worker.group = job.group
                    worker.calls.append((worker.actor.make.remote(job), job))

    def _collect(self, worker: _Worker) -> tuple[Job, bytes | str] | None:
        call, job = worker.calls.popleft()
        try:
            result = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return self._replace(worker, job, summary(error))
        if job is not None:
            return job, result
        if result is not None:
            raise Error(result)
        worker.failed_starts = 0
        return None

    def _replace(self, worker: _Worker, running: Job | None, cause: str) -> tuple[Job, str] | None:
        """A row is to blame only if it was alone: the next may have killed the worker before the reply had left."""
        was_alone = not worker.calls
        for _, job in worker.calls:
            assert job is not None
            self._suspects.add(job.line)
            self._ledger.put_back(job)
        worker.calls.clear()
        worker.group = None
        self._ray.kill(worker.actor)
        worker.failed_starts += running is None
        if worker.failed_starts == _ATTEMPTS:
            raise Error(f"a worker died {_ATTEMPTS} times while starting: {cause}")
        self._start(worker)
        if running is None:
            return None
        self._suspects.add(running.line)
        self._deaths[running.line] += was_alone
        if self._deaths[running.line] == _ATTEMPTS:
            return running, f"its worker died {_ATTEMPTS} times, perhaps for want of memory"
        self._ledger.put_back(running)
        return None


def results_on_ray(
    ledger: Ledger, open_maker: Callable[[], Maker], address: str, wants_gpus: bool
) -> Generator[tuple[Job, bytes | str], None, None]:
    """With no address, starts Ray on this machine."""
    home = None if address else os.path.expanduser("~")
    with _connected(address) as ray:
        if not (workers := [_Worker(needs) for needs in _places(ray, wants_gpus)]):
            raise Error("the Ray cluster has no node with a CPU or a GPU to offer")
        # Ray would keep a record of each row for its dashboard, in the driver and in the head.
        actor_class = ray.remote(enable_task_events=False)(_Actor)

        def start(worker: _Worker) -> None:
            worker.actor = actor_class.options(**worker.needs).remote()
            worker.calls.append((worker.actor.open.remote(open_maker, home), None))

        yield from _Dispatcher(ray, ledger, start, workers[: ledger.count_waiting()]).results()
