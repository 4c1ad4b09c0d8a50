"""Writes the tape of a call while it is traced, and notices whatever would make a replay wrong."""

import contextlib
import functools
import gc
import random
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from headrace import hosts
from headrace._core import Snapshot
from headrace.capture import fingerprint
from headrace.capture.lazy import require
from headrace.capture.tape import DropoutStep, Step, Tape, TorchStep, spec_of
from headrace.capture.templates import NoTemplateError, make_template
from headrace.gradients.readers import Readers

# transformers leaves these on a model for good. They act only on a collector that the model's own forward sets up.
_HARMLESS_HOOKS = {("transformers.utils.output_capturing", "output_capturing_hook")}

ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)
DRAWS_RANDOM_NUMBERS = "it draws random numbers"


def _generator_states(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]


def host_random_state() -> tuple[object, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _random_state(device: torch.device) -> tuple[object, ...]:
    return *host_random_state(), _generator_states(device)


def _unknown_hook(model: torch.nn.Module, state: Snapshot) -> str | None:
    """The model's own hooks do not count: they run around the call, on real tensors."""
    hooks = fingerprint.global_hooks()
    # `modules` passes each one up through a generator for every level, which takes ten times as long.
    seen, unvisited = {id(model), id(None)}, [model] if state.has_hooks else []
    while unvisited:
        for module in unvisited.pop()._modules.values():
            if id(module) not in seen:
                assert module is not None
                seen.add(id(module))
                unvisited.append(module)
                if module._forward_hooks or module._forward_pre_hooks:
                    hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    for hook in hooks:
        name = getattr(hook, "__name__", type(hook).__name__)
        if (getattr(hook, "__module__", None), name) not in _HARMLESS_HOOKS:
            return name
    return None


def _changed(before: Snapshot, after: Snapshot) -> bool:
    return (
        before.digest != after.digest
        or before.addresses != after.addresses
        or any(old is not new for old, new in zip(before.tensors, after.tensors, strict=True))
    )


class Recorder:
    def __init__(self, model_state: Snapshot, call: Snapshot, device: torch.device) -> None:
        self.steps: list[Step] = []
        self.native_ops = 0
        self.fallback_ops: Counter[str] = Counter()
        self.fallback_reasons: dict[str, str] = {}
        self.obstacle: str | None = None
        """The first reason found why this call cannot be replayed."""
        self.has_proxies = False
        self.trains = torch.is_grad_enabled()
        """Gradients were on as the call began. If the model turns them on itself, PyTorch does that part."""
        self.may_need_gradients = self.trains and (model_state.needs_grad or call.needs_grad)
        self.has_gradients = False
        """The engine has read a tensor that needs one."""
        self.saves_memory = False
        self.readers = Readers()
        self.reason_for_plain: str | None = None
        """Why the result of this call cannot be used."""
        self.began_in_inference_mode = torch.is_inference_mode_enabled()
        arrays = [it for it in (*model_state.buffers, *call.buffers) if isinstance(it, np.ndarray)]
        self.exposed_addresses = [array.ctypes.data for array in arrays]
        """Of the NumPy arrays that the call is known to have."""
        self.model_tensor_count = len(model_state.tensors)
        self._model_state = model_state
        self._call = call
        self._device = device
        self._modes = fingerprint.modes()
        self._random_state = _random_state(device)
        given = [*model_state.tensors, *call.tensors]
        self._given = {id(tensor): slot for slot, tensor in enumerate(given)}
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._aliases: list[weakref.ref[torch.Tensor]] = []
        self._slot_count = len(given)
        if len(self._given) < len(given):
            self.forbid_replay("an argument is also one of the model's own tensors")
        for snapshot, place in ((model_state, "the model holds"), (call, "an argument is")):
            if snapshot.opaque is not None:
                self.forbid_replay(f"{place} a {snapshot.opaque.__name__}, whose state cannot be watched")

    def note_fallback(self, name: str, reason: str) -> None:
        self.fallback_ops[name] += 1
        self.fallback_reasons[name] = reason

    def forbid_replay(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    @contextlib.contextmanager
    def watching_generators(self) -> Iterator[None]:
        """Around each function that PyTorch runs, as a model that seeds or forks a generator shows no net change."""
        states = None if self.obstacle else _generator_states(self._device)
        yield
        if states is not None and states != _generator_states(self._device):
            self.forbid_replay(DRAWS_RANDOM_NUMBERS)

    def draw(self, step: DropoutStep) -> torch.Tensor:
        """A replay makes the same draws, so they are no obstacle to it."""
        *others, generators = self._random_state
        if _generator_states(self._device) != generators:
            self.forbid_replay(DRAWS_RANDOM_NUMBERS)
        (kept,) = step.run([], [])
        self._random_state = (*others, _generator_states(self._device))
        step.writes.append(self.add(kept))
        self.steps.append(step)
        return kept

    def may_change_unseen(self, tensor: torch.Tensor) -> bool:
        """Memory shared with NumPy can be written at any moment, so reading it cannot be put off."""
        if (self.obstacle is None and not self.exposed_addresses) or not tensor.is_cpu:
            return False
        storage = tensor.untyped_storage()
        if not storage.resizable() and self.known_slot(tensor) is None and self._aliased_slot(tensor) is None:
            return True
        return any(0 <= address - storage.data_ptr() < storage.nbytes() for address in self.exposed_addresses)

    def known_slot(self, tensor: torch.Tensor) -> int | None:
        if (made := self._made.get(id(tensor))) and made[0]() is tensor:
            return made[1]
        return self._given.get(id(tensor))

    def may_repeat_blocks(self) -> bool:
        """As far as can be told before the call: see blocks.py."""
        if self.obstacle or self.trains or self.exposed_addresses or fingerprint.global_hooks():
            return False
        anchors = (*self._model_state.anchors, *self._call.anchors)
        return all(hosts.is_library_code(it) for it in anchors if type(it) is types.CodeType)

    def weight_slots(self, tensors: list[torch.Tensor]) -> list[int]:
        """Raises UnsupportedError unless they were all the model's as the call began."""
        count = self.model_tensor_count
        slots = [self._given.get(id(tensor), count) for tensor in tensors]
        require(max(slots, default=-1) < count)
        return slots

    def slot_of(self, tensor: torch.Tensor) -> int:
        slot = self.known_slot(tensor)
        if slot is None:
            self.forbid_replay("it uses a tensor that is neither an argument nor the model's")
            return self._new_slot()
        return slot

    def slot_to_read(self, tensor: torch.Tensor) -> int:
        """For the engine, which needs only an address. Subclasses of Parameter shed their type unseen by capture."""
        slot = self.known_slot(tensor)
        if slot is None and (slot := self._aliased_slot(tensor)) is not None:
            self._aliases.append(weakref.ref(tensor))
        return self.slot_of(tensor) if slot is None else slot

    def is_weight(self, slot: int, tensor: torch.Tensor) -> bool:
        """It will be at the same address in the next call. torch.compile passes weights as arguments."""
        return slot < self.model_tensor_count or (slot < len(self._given) and type(tensor) is torch.nn.Parameter)

    @functools.cached_property
    def _subclass_slots(self) -> dict[int, int]:
        pairs = enumerate(zip(self._model_state.tensors, self._model_state.addresses, strict=True))
        return {address: slot for slot, (tensor, address) in pairs if type(tensor) not in ORDINARY_TYPES}

    def _aliased_slot(self, tensor: torch.Tensor) -> int | None:
        slot = self._subclass_slots.get(tensor.data_ptr())
        return slot if slot is not None and spec_of(self._model_state.tensors[slot]) == spec_of(tensor) else None

    def add(self, tensor: torch.Tensor) -> int:
        """The slot for a step's result. A function that returns its argument leaves that argument's slot alone."""
        known = self.known_slot(tensor)
        slot = self._new_slot()
        if known is None:
            self._made[id(tensor)] = (weakref.ref(tensor), slot)
        return slot

    def _new_slot(self) -> int:
        self._slot_count += 1
        return self._slot_count - 1

    def add_torch_step(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], results: list[torch.Tensor]
    ) -> None:
        if fingerprint.modes() != self._modes:
            self.forbid_replay("it changes the gradient or autocast mode around a function that PyTorch runs")
        if any(result.layout != torch.strided or result.is_nested for result in results):
            self.forbid_replay("it makes a sparse or nested tensor")
        if self.obstacle is None:
            reads: list[int] = []
            try:
                arguments = make_template((tuple(args), kwargs), self._noting(reads), lambda _value: False)
                self.steps.append(
                    TorchStep(function, arguments, reads, [*map(self.add, results)], [*map(spec_of, results)])
                )
                return
            except NoTemplateError as error:
                self.forbid_replay(f"it passes {error} to a function that PyTorch runs")
        for result in results:
            self.add(result)

    def _noting(self, slots: list[int]) -> Callable[[torch.Tensor], int]:
        def slot_of(tensor: torch.Tensor) -> int:
            slots.append(self.slot_of(tensor))
            return slots[-1]

        return slot_of

    def finish(self, model: torch.nn.Module, result: object, snapshot_call: Callable[[], Snapshot]) -> Tape | None:
        """The tape, or None with the reason in `obstacle`."""
        model_state = fingerprint.snapshot_model(model) if self.obstacle is None else self._model_state
        if hook := _unknown_hook(model, model_state):
            self.obstacle = f"the hook {hook} may have effects of its own"
        if _random_state(self._device) != self._random_state:
            self.obstacle = DRAWS_RANDOM_NUMBERS
        if self.obstacle is not None:
            return None
        call = snapshot_call()
        if _changed(self._model_state, model_state):
            self.forbid_replay("it changes the model's attributes")
        if _changed(self._call, call):
            self.forbid_replay("it changes its arguments")
        slots: list[int] = []
        try:
            template = make_template(result, self._noting(slots), lambda it: model_state.shares(it) or call.shares(it))
        except NoTemplateError as error:
            self.forbid_replay(f"it returns {error}")
            return None
        if self._has_escaped(set(slots)):
            self.forbid_replay("it keeps a tensor that it does not return")
        if self.obstacle is not None:
            return None
        counts = (self._slot_count, self.model_tensor_count, self.native_ops)
        return Tape(self.steps, template, set(slots), *counts, self.fallback_ops, (model_state.anchors, call.anchors))

    def _has_escaped(self, result_slots: set[int]) -> bool:
        if any(alias() is not None for alias in self._aliases):
            return True
        alive: dict[int, Any] = {slot: made() for made, slot in self._made.values() if made() is not None}
        bases = {id(it._base) for it in alive.values()}
        for slot in [slot for slot in alive if slot in result_slots or id(alive[slot]) in bases]:
            del alive[slot]
        if not (alive and self.trains):
            return bool(alive)
        # What PyTorch has saved for its own backward pass is alive too, but no Python object holds it.
        kept = tuple(alive.values())
        return any(holder is not alive and holder is not kept for holder in gc.get_referrers(*kept))
