"""A model's weights on a Vulkan device. The engine holds the copies; this tells it when PyTorch changes a weight."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from headrace import _core
from headrace.budget import Tenancy
from headrace.capture.strides import span_of
from headrace.vulkan import foreign

# As in runtime/budget.cpp: blocks that cannot move leave this part of the room to working memory.
_ARENA_PART = 1 / 4

_Guess = TypeVar("_Guess")
_all: weakref.WeakSet["Copies"] = weakref.WeakSet()


def _identity(state: _core.Snapshot) -> object:
    return state.digest, state.addresses, list(map(id, state.tensors))


def _note_freed(owner: "weakref.ref[Copies]", address: int, _storage: object) -> None:
    if copies := owner():
        copies.note_freed(address)


@functools.cache
def _follow_optimizers() -> None:
    """A fused optimizer leaves the versions of its weights as they were, and may change only a few rows."""

    def note_step(optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        for copies in list(_all):
            copies.stepped.update(id(weight) for group in optimizer.param_groups for weight in group["params"])

    register_optimizer_step_post_hook(note_step)


class Copies:
    def __init__(self, tenancy: Tenancy, home: torch.device, engine: torch.device) -> None:
        """`home` is the device of the model's tensors, and `engine` the Vulkan one."""
        self.home = home
        self._model = tenancy.model
        self._tenant = tenancy.tenant(engine)
        self._budget = tenancy.budget.on(engine)
        self.mirror = _core.Mirror(self._tenant)
        self._lock = threading.RLock()
        self._is_busy = self._has_moved_weights = False
        self._last_use = 0.0
        self._followed: object = None
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._freed: list[int] = []
        self._tensors: list[tuple[int, weakref.ref[torch.Tensor]]] = []
        self._versions: list[int | None] = []
        self._check_model: Callable[[], bool] | None = None
        self._crowding_graph: _core.Graph | None = None
        self.stepped: set[int] = set()
        """The ids of the weights that an optimizer has updated since the last call."""
        _all.add(self)
        _follow_optimizers()

    def guess(self, start: Callable[[], _Guess | None], snapshot: Callable[[], _core.Snapshot]) -> _Guess | None:
        """A run here returns only with its results, so the model's snapshot is taken while `start` waits for them."""
        with self.in_use():
            if self._followed is None:
                return None
            self._check_model = is_followed = functools.cache(lambda: _identity(snapshot()) == self._followed)
            try:
                guess = start()
            finally:
                self._check_model = None
            return guess if guess is not None and is_followed() else None

    def renew_changed(self) -> bool:
        """While the device works. True if it is working on a stale copy."""
        if self._check_model:
            self._check_model()
        self._notice_writes()
        return self.mirror.renew_changed()

    def follow(self, state: _core.Snapshot) -> bool:
        """Before a call, takes account of tensors that were replaced. If it moves any, it returns True."""
        identity = _identity(state)
        with self.in_use():
            self._notice_writes()
            if identity == self._followed:
                return False
            self._has_moved_weights = self.home.type != "cpu"
            if self._has_moved_weights and foreign.move_to_host(self._model, self.home):
                return True
            pairs = zip(state.addresses, state.tensors, strict=True)
            self._watch([(at, it) for at, it in pairs if at and it.device == self.home and foreign.is_on_host(it)])
            self._followed = identity
            return False

    def _watch(self, tensors: Sequence[tuple[int, torch.Tensor]]) -> None:
        tensors = [(address, tensor) for address, tensor in tensors if tensor.numel()]
        self.mirror.watch([address for address, _ in tensors], [span_of(it) * it.itemsize for _, it in tensors])
        # Another storage may get the same address, and differ in too few places for samples to show it.
        self._storages = [
            weakref.ref(tensor.untyped_storage(), functools.partial(_note_freed, weakref.ref(self), address))
            for address, tensor in tensors
        ]
        known = {(address, id(reference())) for address, reference in self._tensors}
        self._tensors = [(address, weakref.ref(tensor)) for address, tensor in tensors if not tensor.is_inference()]
        self._versions = self._read_versions()
        for address, reference in self._tensors:
            if (address, id(reference())) not in known:
                self.mirror.mark_changed(address)

    def _read_versions(self) -> list[int | None]:
        return [None if (tensor := reference()) is None else tensor._version for _, reference in self._tensors]

    def note_freed(self, address: int) -> None:
        """Called wherever a storage dies. A host that unloads a model expects the card's memory back at once."""
        self._freed.append(address)
        with self._if_idle() as is_idle:
            if is_idle:
                self._forget_freed()

    def _forget_freed(self) -> None:
        while self._freed:
            self.mirror.forget(self._freed.pop())
            self._followed = None

    def _notice_writes(self) -> None:
        """Those that PyTorch knows of. The engine samples the contents for the rest."""
        if self.stepped:
            stepped, self.stepped = self.stepped, set()
            for address, reference in self._tensors:
                if id(reference()) in stepped:
                    self.mirror.mark_changed(address)
        if (versions := self._read_versions()) != self._versions:
            for (address, _), old, new in zip(self._tensors, self._versions, versions, strict=True):
                if old != new:
                    self.mirror.mark_changed(address)
            self._versions = versions

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                self._last_use = time.monotonic()
                self._forget_freed()
                yield
            finally:
                self._is_busy = was_busy

    @contextlib.contextmanager
    def _if_idle(self) -> Iterator[bool]:
        is_held = self._lock.acquire(blocking=False)
        try:
            yield is_held and not self._is_busy
        finally:
            if is_held:
                self._lock.release()

    def device_bytes(self) -> int:
        return self._tenant.usage().device_bytes

    def make_room(self, graph: _core.Graph, inputs: Sequence[int]) -> None:
        """For the weights that a run still has to copy, and for those that found no room before."""
        host_bytes = self._tenant.usage().host_bytes
        if host_bytes and graph is not self._crowding_graph and self._has_room_for(2 * host_bytes):
            self.mirror.drop_copies()
        if missing_bytes := self.mirror.missing_bytes(graph, inputs):
            while not self._has_room_for(missing_bytes) and self.evict_another():
                pass

    @contextlib.contextmanager
    def on_the_host(self, graph: _core.Graph) -> Iterator[None]:
        """For a run that needs the room of its own weights. They are copied again, and this time streamed."""
        self.mirror.drop_copies()
        self._tenant.set_allocates_on_host(True)
        try:
            yield
            self._crowding_graph = graph
        except BaseException:
            self.mirror.drop_copies()
            raise
        finally:
            self._tenant.set_allocates_on_host(False)

    def _has_room_for(self, size_bytes: int) -> bool:
        room_bytes = self._budget.room_bytes()
        held_bytes = self.device_bytes() + sum(other.device_bytes() for other in self._neighbours())
        return size_bytes <= room_bytes - _ARENA_PART * (room_bytes + held_bytes)

    def _neighbours(self) -> list["Copies"]:
        return [other for other in list(_all) if other is not self and other._budget is self._budget]

    def evict_another(self) -> bool:
        """Drops the copies of the model that has been idle longest. They are made again when it next runs."""
        for other in sorted(self._neighbours(), key=lambda other: other._last_use):
            with other._if_idle() as is_idle:
                if is_idle and other.device_bytes():
                    other.mirror.drop_copies()
                    return True
        return False

    def yield_to_pytorch(self) -> None:
        """Before a plain call, puts back on their card the weights that left it."""
        if not self._has_moved_weights:
            return
        with self.in_use():
            self._has_moved_weights, self._followed = False, None
            self.mirror.drop_copies()
            foreign.move_back(self._model, self.home)
