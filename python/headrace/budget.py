"""One memory budget for several models. The engine keeps it; this puts their Parameters in memory that it can move."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from headrace import _core, devices, hosts, waiting
from headrace.errors import DeviceError, OutOfMemoryError
from headrace.reporting import Report

# Weights that were replaced after `accelerate` are moved into blocks once they take this part of the budget.
_LARGEST_FIXED_PART = 1 / 16
# With no limit, models that would take more than this part of what is free are loaded into blocks.
_LARGEST_ROOMY_PART = 3 / 4
# With less room than this, a new size may find no way to fit beside weights that cannot move.
_LEAST_ROOM_BYTES = 256 << 20


class Budget:
    """What one call of `accelerate` may hold on each device. With no limit, that is what is free."""

    def __init__(self, limit_bytes: int | None) -> None:
        self.limit_bytes = limit_bytes
        self.tenancies: weakref.WeakSet[Tenancy] = weakref.WeakSet()
        """Those that began dormant."""
        self._on_device: dict[torch.device, _core.Budget] = {}

    def on(self, device: torch.device) -> _core.Budget:
        if device not in self._on_device:
            self._on_device.setdefault(device, _core.make_budget(devices.open_device(device), self.limit_bytes))
        return self._on_device[device]

    def admit(
        self, models: Sequence[torch.nn.Module], destination: torch.device | None
    ) -> dict[torch.nn.Module, "Tenancy"]:
        """Loads the models that are on a GPU, or bound for one, unless it and the host together cannot hold them."""
        tenancies = {model: Tenancy(self, model) for model in models}
        if self.limit_bytes is None and (destination is None or self._has_room_for(models, destination)):
            return tenancies
        bound_for: dict[torch.device, list[torch.nn.Module]] = {}
        for model in tenancies:
            if (device := destination or hosts.home_device(model)).type == "cuda":
                # Where the engine cannot run, models run plain, with a warning.
                with contextlib.suppress(DeviceError):
                    self.on(device)
                    bound_for.setdefault(device, []).append(model)
        for device, arrivals in bound_for.items():
            torch.cuda.empty_cache()
            for model in arrivals:
                tenancies[model].tenant(device).set_fixed_bytes(
                    sum(it.nbytes for it in model.buffers() if _is_plain(it))
                )
            self._require_space(arrivals, device)
        for device, arrivals in bound_for.items():
            for model in arrivals:
                tenancies[model].load(device, whole=destination is not None)
        return tenancies

    def _has_room_for(self, models: Iterable[torch.nn.Module], device: torch.device) -> bool:
        if device.type != "cuda":
            return True
        weights = (weight for model in models for weight in model.parameters() if _is_plain(weight))
        arriving_bytes = sum(weight.nbytes for weight in weights if weight.device != device)
        if not arriving_bytes:
            return True
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return arriving_bytes <= _LARGEST_ROOMY_PART * (devices.open_device(device).free_bytes() + cached_bytes)

    def has_dormant_models(self) -> bool:
        return not all(tenancy.is_awake for tenancy in list(self.tenancies))

    def wake_idle(self, device: torch.device, wanted_bytes: int, addresses_in_use: Iterable[int]) -> None:
        """Puts about so many bytes of idle models' weights in blocks, which can then give way. Longest idle first."""
        tenancies = sorted(self.tenancies, key=lambda tenancy: tenancy.last_call_time)
        in_use = set(addresses_in_use).union(*(tenancy.addresses_in_use for tenancy in tenancies))
        for tenancy in tenancies:
            if wanted_bytes > 0:
                wanted_bytes -= tenancy.wake_if_idle(device, in_use)

    def _require_space(self, models: Iterable[torch.nn.Module], device: torch.device) -> None:
        budget = self.on(device)
        total_bytes = freed_bytes = 0
        for weights in map(movable_weights, models):
            total_bytes += sum(layout.bytes for layout in budget.lay_out([weight.nbytes for weight in weights]))
            # Weights mapped from a file are page cache, which counts as free already.
            freed_bytes += sum(it.nbytes for it in weights if it.is_cpu and it.untyped_storage().resizable())
        try:
            budget.require_space(total_bytes, freed_bytes)
        except OutOfMemoryError as error:
            raise devices.TorchOutOfMemoryError(*error.args) from None


WHAT_IS_FREE = Budget(None)
"""Shared by all the models that were given no budget, so that any of them can give way to any other."""


class Tenancy:
    """One model's part in a budget, and a context around each of its calls.

    With no limit it is dormant until the GPU is found full: its weights stay PyTorch's, and its plans ask no budget.
    """

    def __init__(self, budget: Budget, model: torch.nn.Module) -> None:
        self.budget = budget
        self.is_awake = budget.limit_bytes is not None
        self.last_call_time = 0.0
        self.before_call: Callable[[], None] | None = None
        self.model = model
        self._tenants: dict[torch.device, _core.Tenant] = {}
        self._addresses: Sequence[int] = ()
        self._move_due_on: torch.device | None = None
        self._running_calls = 0
        self._lock = threading.RLock()
        if not self.is_awake:
            budget.tenancies.add(self)

    def __enter__(self) -> None:
        if self.before_call:
            self.before_call()
        with self._lock:
            # Not left to `follow`, which a call that is queued on a guess never reaches.
            if self._move_due_on and not (self._running_calls or torch.cuda.is_current_stream_capturing()):
                device, self._move_due_on = self._move_due_on, None
                if self.is_awake:
                    self._gather([*self.model.parameters(), *self.model.buffers()], device)
                else:
                    self.load(device, whole=False)
            self._running_calls += 1
        if self.budget.limit_bytes is not None:
            waiting.start_counting()

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            self._running_calls -= 1
        waiting.stop_counting()
        self.last_call_time = time.monotonic()

    @contextlib.contextmanager
    def also_holding(self, size_bytes: int, device: torch.device) -> Iterator[None]:
        tenant = self.tenant(device)
        tenant.add_waiting_bytes(size_bytes)
        try:
            yield
        finally:
            tenant.add_waiting_bytes(-size_bytes)

    @property
    def addresses_in_use(self) -> Sequence[int]:
        return self._addresses if self._running_calls else ()

    def note_cramped(self) -> None:
        """A running call has its weights' addresses in hand, so they move at the start of the next."""
        if not self.is_awake and (device := hosts.home_device(self.model)).type == "cuda":
            self._move_due_on = device

    def tenant(self, device: torch.device) -> _core.Tenant:
        with self._lock:
            if device not in self._tenants:
                self._tenants[device] = self.budget.on(device).add_tenant()
                if device.type == "cuda" and hosts.is_autoencoder(self.model):
                    self._tenants[device].set_runs_between_others(True)
            return self._tenants[device]

    def describe_in(self, report: Report) -> None:
        """Says where the weights are now."""
        with self._lock:
            usages = [tenant.usage() for device, tenant in self._tenants.items() if device.type != "cpu"]
        report.device_weight_bytes = sum(usage.device_bytes for usage in usages)
        report.host_weight_bytes = sum(usage.host_bytes for usage in usages)
        report.pinned_bytes = sum(usage.pinned_bytes for usage in usages)

    def _move_in(self, weights: list[torch.nn.Parameter], device: torch.device) -> None:
        """A block at a time, so that neither the GPU nor the host ever holds the whole model twice."""
        tenant = self.tenant(device)
        for layout in self.budget.on(device).lay_out([weight.nbytes for weight in weights]):
            try:
                block = tenant.allocate(layout.bytes)
            except OutOfMemoryError as error:
                raise devices.TorchOutOfMemoryError(*error.args) from None
            left_gpu = any(weights[index].is_cuda for index in layout.weights)
            for index, offset_bytes in zip(layout.weights, layout.offsets_bytes, strict=True):
                weight = weights[index]
                move_weight(weight, block.view(offset_bytes, weight.nbytes, device.index).untyped_storage())
            if block.is_on_host() and left_gpu:
                torch.cuda.empty_cache()  # The next block can have the memory that these weights have left.
        torch.cuda.empty_cache()

    def load(self, device: torch.device, whole: bool) -> None:
        """Puts in blocks the weights that are on this GPU, or brings the whole model there."""
        self.is_awake = True
        self._move_in([it for it in movable_weights(self.model) if whole or it.device == device], device)
        if whole:
            self.model.to(device)
        self._count([*self.model.parameters(), *self.model.buffers()], device)

    def wake_if_idle(self, device: torch.device, addresses_in_use: set[int]) -> int:
        """Returns the bytes that it has put in blocks."""
        if not self._lock.acquire(blocking=False):
            return 0
        try:
            if self.is_awake or self._running_calls:
                return 0
            weights = [it for it in movable_weights(self.model) if it.device == device]
            if not weights or any(weight.data_ptr() in addresses_in_use for weight in weights):
                return 0
            self.load(device, whole=False)
            return sum(weight.nbytes for weight in weights)
        finally:
            self._lock.release()

    def follow(self, state: _core.Snapshot, device: torch.device, is_new: bool) -> bool:
        """Before a call, takes account of weights that were replaced since the last. True if it has moved any."""
        with self._lock:
            has_changed, self._addresses = state.addresses != self._addresses, state.addresses
            if not self.is_awake:
                if device.type != "cuda" or self._running_calls > 1 or not (is_new and self._finds_card_full(device)):
                    return False
                self.load(device, whole=False)
                return True
            if not has_changed:
                return False
            if self._running_calls > 1:
                # Another call has the present addresses in hand, so the move is left to one that runs alone.
                self._count(state.tensors, device)
                self._move_due_on = device if device.type == "cuda" else None
                return False
            return self._gather(state.tensors, device)

    def _gather(self, tensors: Sequence[torch.Tensor], device: torch.device) -> bool:
        """Counts the weights that are in no block, and puts them in blocks if they are many. True if it has."""
        loose = {id(tensor): tensor.nbytes for tensor in self._count(tensors, device)}
        if not loose:
            return False
        largest_bytes = _LARGEST_FIXED_PART * (self.budget.limit_bytes or self.budget.on(device).room_bytes())
        if sum(loose.values()) <= largest_bytes:
            return False
        weights = [weight for weight in movable_weights(self.model) if id(weight) in loose]
        if (moving_bytes := sum(weight.nbytes for weight in weights)) <= largest_bytes:
            return False
        self.tenant(device).set_fixed_bytes(sum(loose.values()) - moving_bytes)
        try:
            self._move_in(weights, device)
        finally:
            self._count(tensors, device)
        return True

    def _finds_card_full(self, device: torch.device) -> bool:
        if self.budget.on(device).room_bytes() >= _LEAST_ROOM_BYTES:
            return False
        torch.cuda.empty_cache()
        return self.budget.on(device).room_bytes() < _LEAST_ROOM_BYTES

    def release(self) -> None:
        """Gives the weights back to PyTorch. Those that the GPU has no room for stay as they are, and still work."""
        for device in [it for it in self._tenants if self.is_awake and it.type == "cuda"]:
            weights = list(self.model.parameters())
            with contextlib.suppress(torch.OutOfMemoryError):
                for weight, held in zip(weights, self._holds(weights, device, only_own=True), strict=True):
                    if held:
                        move_weight(weight, torch.UntypedStorage(weight.nbytes, device=device))

    def _holds(self, tensors: Sequence[torch.Tensor], device: torch.device, only_own: bool = False) -> list[bool]:
        return self.tenant(device).holds([it.data_ptr() if _is_plain(it) else 0 for it in tensors], only_own)

    def _count(self, tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        """Returns, and counts against the budget, the tensors on a GPU that are in no block."""
        for other, tenant in self._tenants.items():
            if other != device:
                tenant.set_fixed_bytes(0)
        if device.type == "cpu":
            return []
        tensors = [tensor for tensor in tensors if _is_plain(tensor) and tensor.device == device]
        loose = [tensor for tensor, held in zip(tensors, self._holds(tensors, device), strict=True) if not held]
        self.tenant(device).set_fixed_bytes(sum(tensor.nbytes for tensor in loose))
        return loose


def _is_plain(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested and not tensor.is_quantized
    return ordinary and tensor.layout == torch.strided and not tensor.is_meta


def movable_weights(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Not those on a GPU that are a part of some larger tensor, from which moving would cut them off."""
    return [
        weight
        for weight in model.parameters()
        if _is_plain(weight)
        and weight.numel()
        and (weight.is_cpu or weight.untyped_storage().nbytes() == weight.nbytes)
    ]


def move_weight(weight: torch.nn.Parameter, storage: torch.UntypedStorage) -> None:
    """The Parameter stays the same object, with the strides that `.to()` would give it."""
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        strides = torch.empty_like(weight, device="meta").stride()
        moved = torch.empty(0, dtype=weight.dtype, device=storage.device).set_(storage, 0, weight.shape, strides)
        weight.data = moved.copy_(weight)
