"""A model's tapes, filed by digest, and the guess that the next call is like the last."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch

from headrace._core import Snapshot, WeakStorages
from headrace.capture.tape import Tape
from headrace.errors import Error
from headrace.gradients.passes import Pass

MAX_TAPES = 64


class _LastWeights:
    """Where the model's tensors were at the last call. It keeps none of them alive."""

    def __init__(self, state: Snapshot) -> None:
        self.digest = state.digest
        self.addresses = state.addresses
        self.storages = WeakStorages([tensor.untyped_storage() for tensor in state.tensors])

    def matches(self, state: Snapshot) -> bool:
        return state.digest == self.digest and state.addresses == self.addresses


@dataclass(frozen=True)
class Guess:
    """A replay, or the start of one that needs gradients, that was queued before the model was checked."""

    tape: Tape
    result: Any
    weights: _LastWeights
    started: Pass | None = None

    def holds_for(self, state: Snapshot, call: Snapshot) -> bool:
        return self.weights.matches(state) and not share_a_tensor(state, call)


class Shelf:
    """In place of a tape it may hold the reason why there can be none. The least recently used go first."""

    def __init__(self) -> None:
        self._tapes: OrderedDict[tuple[bytes, bytes], Tape | str] = OrderedDict()
        self._last_weights: _LastWeights | None = None
        self._lock = threading.Lock()

    def find(self, model_digest: bytes, call: Snapshot) -> Tape | str | None:
        key = (model_digest, call.digest)
        with self._lock:
            if key in self._tapes:
                self._tapes.move_to_end(key)
            return self._tapes.get(key)

    def file(self, state: Snapshot, call: Snapshot, tape_or_reason: Tape | str) -> None:
        with self._lock:
            self._tapes[state.digest, call.digest] = tape_or_reason
            if len(self._tapes) > MAX_TAPES:
                self._tapes.popitem(last=False)

    def remember_weights(self, state: Snapshot, device: torch.device) -> None:
        last = self._last_weights
        if device.type == "cpu" or 0 in state.addresses:
            self._last_weights = None
        elif last is None or not last.matches(state) or last.storages.hold() is None:
            self._last_weights = _LastWeights(state)

    def guess(self, call: Snapshot) -> Guess | None:
        """Queues the last such call's work on the GPU, so that checking the model, a millisecond or more, overlaps it.

        The tape has no effect but its result, which is dropped if the model turns out to have changed.
        """
        last = self._last_weights
        tape = self.find(last.digest, call) if last else None
        if last is None or not isinstance(tape, Tape) or (storages := last.storages.hold()) is None:
            return None
        try:
            if tape.needs_only_addresses:
                return Guess(tape, tape.replay(storages, last.addresses, call.tensors), last)
            started = tape.start(last.addresses, call.tensors)
            return Guess(tape, None, last, started) if started else None
        except (Error, torch.OutOfMemoryError):
            return None  # The checked call raises it again, unless a change to the model has mended it.


def share_a_tensor(state: Snapshot, call: Snapshot) -> bool:
    return any(state.shares(tensor) for tensor in call.tensors)
