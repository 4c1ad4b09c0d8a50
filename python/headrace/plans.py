"""A graph's executable, which is made again whenever the memory that it can have has changed enough."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from headrace import _core, devices, profiler, spill, waiting
from headrace.budget import WHAT_IS_FREE, Tenancy
from headrace.errors import Error, OutOfMemoryError
from headrace.reporting import Report

_Arguments = tuple[Sequence[int], Sequence[int], Sequence[float], int]
_thread = threading.local()


class _RehearsedError(Error):
    """Ends a call whose first plan would fit."""


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """A call inside ends where it would first launch: quietly, or with the OutOfMemoryError that it would meet."""
    try:
        _thread.is_rehearsing = True
        with contextlib.suppress(_RehearsedError):
            yield
    finally:
        _thread.is_rehearsing = False


@dataclass(frozen=True)
class _Built:
    executable: _core.Executable
    kernels: Counter[str]
    is_fitted: bool
    """To a budget. If not, it takes what it needs and asks nobody, which is quickest while there is room."""

    @classmethod
    def of(cls, executable: _core.Executable, is_fitted: bool) -> "_Built":
        return cls(executable, Counter(executable.kernel_names()), is_fitted)


class Plan:
    def __init__(self, graph: _core.Graph, device: torch.device, tenancy: Tenancy | None, report: Report) -> None:
        """Without a tenancy, no model's weights are moved on this plan's account, unless they are in blocks already."""
        self._graph = graph
        self._device = device
        self._tenancy = tenancy
        self._report = report
        self._built: _Built | None = None
        if not self._is_awake():
            self._built = _Built.of(_core.Executable(devices.open_device(device), graph), is_fitted=False)

    @property
    def kernels(self) -> Counter[str]:
        """Under a budget, none until the first launch."""
        return self._built.kernels if self._built else Counter()

    def widened(self) -> "Plan":
        """The same work in float32."""
        return Plan(self._graph.widened(), self._device, self._tenancy, self._report)

    def release(self) -> None:
        if self._built:
            self._built.executable.release()

    def launch(
        self, inputs: Sequence[int], outputs: Sequence[int], numbers: Sequence[float], weight_bytes: int
    ) -> None:
        try:
            if getattr(_thread, "is_rehearsing", False):
                self._require_fit(inputs)
                raise _RehearsedError
            arguments = inputs, outputs, numbers, devices.current_stream(self._device)
            if self._tenancy and (waiting_bytes := waiting.bytes_beside(inputs, self._device)):
                with self._tenancy.also_holding(waiting_bytes, self._device):
                    executable = self._run(arguments)
            else:
                executable = self._run(arguments)
        except OutOfMemoryError as error:
            raise devices.TorchOutOfMemoryError(*error.args) from None
        report = self._report
        report.split_ops += executable.split_ops()
        report.streamed_bytes += executable.streamed_bytes()
        if stored_bytes := executable.stored_bytes():
            report.offloaded_bytes += stored_bytes
            report.host_activation_bytes = max(report.host_activation_bytes, executable.host_bytes())
        report.peak_bytes = max(report.peak_bytes, executable.held_bytes() + (0 if self._is_awake() else weight_bytes))

    def _is_awake(self) -> bool:
        return self._tenancy is not None and self._tenancy.is_awake

    def _run(self, arguments: _Arguments) -> _core.Executable:
        built = self._built
        if built and not (built.executable.is_outgrown() if built.is_fitted else self._is_awake()):
            if self._try(built, arguments):
                return built.executable
            if self._device.type == "cuda":
                spill.make_room(0 if built.is_fitted else self._growth_bytes(built), self._device.index)
                if self._try(built, arguments):
                    return built.executable
        built = self._built = self._fit(arguments[0])
        self._launch(built, arguments)
        return built.executable

    def _growth_bytes(self, built: _Built) -> int:
        return built.executable.arena_bytes() - devices.open_device(self._device).arena_bytes()

    def _try(self, built: _Built, arguments: _Arguments) -> bool:
        """A run that finds too little memory is refused before any work."""
        try:
            self._launch(built, arguments)
        except OutOfMemoryError:
            return False
        return True

    def _launch(self, built: _Built, arguments: _Arguments) -> None:
        if session := profiler.thread.session:
            session.note(built.executable, self._report, self._device, partial(built.executable.profile, *arguments))
        replays = built.executable.replays()
        built.executable.run(*arguments)
        self._report.graph_launches += built.executable.replays() - replays

    def _require_fit(self, inputs: Sequence[int]) -> None:
        built, free_bytes = self._built, devices.open_device(self._device).free_bytes()
        if built is None or built.is_fitted or self._is_awake() or self._growth_bytes(built) > free_bytes:
            _core.require_fit(self._tenant_with_most_room(inputs), self._graph, inputs)

    def _fit(self, inputs: Sequence[int]) -> _Built:
        return _Built.of(_core.Executable(self._tenant_with_most_room(inputs), self._graph, inputs), is_fitted=True)

    def _tenant_with_most_room(self, inputs: Sequence[int]) -> _core.Tenant:
        """On a full card, empties PyTorch's cache and lets idle models' weights move."""
        tenancy, device = self._tenancy, self._device
        budget = (tenancy.budget if tenancy else WHAT_IS_FREE).on(device)
        tenant = tenancy.tenant(device) if tenancy else budget.add_tenant()
        if device.type != "cuda" or not budget.is_short_of_memory():
            return tenant
        spill.make_room(0, device.index)
        if tenancy and tenancy.budget is WHAT_IS_FREE and tenancy.budget.has_dormant_models():
            whole = _core.Executable(devices.open_device(device), self._graph)
            wanted_bytes = whole.arena_bytes() + tenant.usage().host_bytes + tenant.usage().device_bytes
            tenancy.budget.wake_idle(device, wanted_bytes - budget.room_bytes(), inputs)
            if whole.arena_bytes() > budget.room_bytes():
                tenancy.note_cramped()
        return tenant
