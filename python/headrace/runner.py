"""Runs the calls of one accelerated model: replayed where that is safe, else traced, else plain."""

import contextlib
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext

from headrace._core import Snapshot
from headrace.capture import fingerprint, functions
from headrace.capture.placeholder import real_tensor
from headrace.capture.recorder import DRAWS_RANDOM_NUMBERS, Recorder
from headrace.capture.tape import StaleTapeError, Tape
from headrace.capture.tracer import CannotTraceError, Tracer, is_tracing
from headrace.errors import DeviceError, Error, HeadraceWarning
from headrace.hosts import home_device
from headrace.programs import Policy, Programs
from headrace.reporting import Report

MAX_TAPES = 64


def _reason_to_stand_aside() -> str | None:
    """Other tools that watch or transform PyTorch's functions need to see the model's own."""
    if torch._C._get_tracing_state() is not None or torch._C._len_torch_dispatch_stack():
        return "another tracer is active"
    if any(not isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack()):
        return "another tracer is active"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a function transform is active"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "the caller is capturing a CUDA graph"
    return None


class _LastWeights:
    """Where the model's tensors were at the last call. It keeps none of them alive."""

    def __init__(self, state: Snapshot) -> None:
        self.digest = state.digest
        self.addresses = state.addresses
        storages = [tensor.untyped_storage() for tensor in state.tensors]
        self._storages = [weakref.ref(storage) for storage in storages]
        self._starts = [storage.data_ptr() for storage in storages]

    def hold(self) -> list[torch.UntypedStorage] | None:
        """The storages, if all their memory is still there to be read."""
        storages = [storage for reference in self._storages if (storage := reference()) is not None]
        return storages if [storage.data_ptr() for storage in storages] == self._starts else None

    def matches(self, state: Snapshot) -> bool:
        return state.digest == self.digest and state.addresses == self.addresses


class Runner:
    def __init__(self, model: torch.nn.Module, policy: Policy, replay: bool, report: Report) -> None:
        self.report = report
        self.paused = 0
        self.tenancy = policy.tenancy
        self._model = model
        self._policy = policy
        self._replay = replay
        self._lock = threading.Lock()
        # Traces take turns, since a model may keep placeholders in its attributes meanwhile.
        self._trace_lock = threading.Lock()
        self.forget()

    def forget(self) -> None:
        self._programs: dict[torch.device, Programs | str] = {}
        self._tapes: OrderedDict[tuple[bytes, bytes], Tape | str] = OrderedDict()
        self._last_weights: _LastWeights | None = None
        self._reason_for_plain: str | None = None

    def programs_on(self, device: torch.device) -> Programs | str:
        """The model's plans for a device, or why the engine cannot run there, which is also said once as a warning."""
        with self._lock:
            if device not in self._programs:
                try:
                    self._programs[device] = Programs(device, self._policy, self.report)
                except DeviceError as error:
                    self._programs[device] = str(error)
                    # The same text from the same line, so that the models of a pipeline share one message.
                    warnings.warn(f"{error} Until then, models on {device} run plain.", HeadraceWarning, stacklevel=1)
            programs = self._programs[device]
        if isinstance(programs, Programs):
            self.report.backend, self.report.hardware = device.type, programs.hardware
        return programs

    def call(self, method: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.paused or is_tracing():
            return function(*args, **kwargs)
        if reason := self._reason_for_plain or _reason_to_stand_aside():
            return self._run_plain(reason, function, args, kwargs)
        call = fingerprint.snapshot_call(method, args, kwargs)
        programs = self.programs_on(self._device_for(call))
        if isinstance(programs, str):
            return self._run_plain(programs, function, args, kwargs)

        last, guess = self._last_weights, self._replay_unchecked(call)
        state = fingerprint.snapshot_model(self._model)
        if guess is not None and last is not None and last.matches(state) and not _share_a_tensor(state, call):
            return self._count_replay(*guess)
        del guess
        if torch.is_grad_enabled() and (state.needs_grad or call.needs_grad):
            return self._run_plain("it needs gradients (call it under torch.no_grad())", function, args, kwargs)
        if self.tenancy and self.tenancy.follow(state, programs.device):
            state = fingerprint.snapshot_model(self._model)

        key = (state.digest, call.digest)
        tape = self._find_tape(key)
        if isinstance(tape, Tape) and not _share_a_tensor(state, call):
            try:
                result = tape.replay(state.tensors, state.addresses, call.tensors)
            except StaleTapeError as error:
                tape = f"the shape that {functions.name_of(error.args[0])} returns depends on values"
                self._file_tape(key, tape)
            else:
                self._remember_weights(programs, state)
                return self._count_replay(tape, result)
        recorder = Recorder(state, call, programs.device)
        if isinstance(tape, str) or not self._replay:
            recorder.forbid_replay(tape if isinstance(tape, str) else "replay=False was asked for")
        try:
            with self._trace_lock:
                result = self._trace(
                    Tracer(programs, recorder, _weight_bytes(state, programs.device)), function, args, kwargs
                )
                new_tape = recorder.finish(self._model, result, lambda: fingerprint.snapshot_call(method, args, kwargs))
        except CannotTraceError as error:
            self._reason_for_plain = str(error)
            return self._run_plain(str(error), function, args, kwargs)
        if new_tape is not None:
            self._file_tape(key, new_tape)
            self._remember_weights(programs, state)
        elif recorder.obstacle == DRAWS_RANDOM_NUMBERS:
            # A model that seeds a generator leaves it as it found it from the second call on.
            self._file_tape(key, recorder.obstacle)
        self._count_capture(recorder)
        return result

    def _trace(self, tracer: Tracer, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return tracer.trace(function, args, kwargs)
        except BaseException:
            # What the model stored before the failure is computed now, while the inputs still have their values.
            for tensor in fingerprint.snapshot_model(self._model).tensors:
                with contextlib.suppress(Error):
                    real_tensor(tensor)
            raise

    def _device_for(self, call: Snapshot) -> torch.device:
        """An offloaded model waits on the CPU, and its hooks bring it to where its arguments are."""
        for tensor in call.tensors:
            if not tensor.is_cpu:
                return tensor.device
        return home_device(self._model)

    def _replay_unchecked(self, call: Snapshot) -> tuple[Tape, Any] | None:
        """Queues the last such call's work on the GPU, so that checking the model, a millisecond or more, overlaps it.

        The tape has no effect but its result, which is dropped if the model turns out to have changed.
        """
        last = self._last_weights
        tape = self._find_tape((last.digest, call.digest)) if last else None
        if last is None or not isinstance(tape, Tape) or not tape.needs_only_addresses or self._policy.guards_overflow:
            return None
        if (storages := last.hold()) is None:
            return None
        try:
            return tape, tape.replay(storages, last.addresses, call.tensors)
        except Error:
            return None  # The checked call raises it again, unless a change to the model has mended it.

    def _remember_weights(self, programs: Programs, state: Snapshot) -> None:
        last = self._last_weights
        if programs.device.type != "cuda" or 0 in state.addresses:
            self._last_weights = None
        elif last is None or not last.matches(state) or last.hold() is None:
            self._last_weights = _LastWeights(state)

    def _find_tape(self, key: tuple[bytes, bytes]) -> Tape | str | None:
        with self._lock:
            if key in self._tapes:
                self._tapes.move_to_end(key)
            return self._tapes.get(key)

    def _file_tape(self, key: tuple[bytes, bytes], tape_or_reason: Tape | str) -> None:
        with self._lock:
            self._tapes[key] = tape_or_reason
            if len(self._tapes) > MAX_TAPES:
                self._tapes.popitem(last=False)

    def _run_plain(self, reason: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.report.plain_calls += 1
        self.report.notes[f"ran plain: {reason}"] += 1
        return function(*args, **kwargs)

    def _count_call(self, work: Tape | Recorder) -> None:
        self.report.calls += 1
        self.report.native_ops += work.native_ops
        self.report.fallback_ops.update(work.fallback_ops)

    def _count_replay(self, tape: Tape, result: Any) -> Any:
        self._count_call(tape)
        self.report.replays += 1
        return result

    def _count_capture(self, recorder: Recorder) -> None:
        self._count_call(recorder)
        self.report.captures += 1
        if recorder.obstacle is not None:
            self.report.notes[f"not replayed: {recorder.obstacle}"] += 1


def _share_a_tensor(state: Snapshot, call: Snapshot) -> bool:
    return any(state.shares(tensor) for tensor in call.tensors)


def _weight_bytes(state: Snapshot, device: torch.device) -> int:
    """What the weights count against the budget: nothing on the CPU, where it bounds working memory."""
    if device.type == "cpu":
        return 0
    return sum(tensor.nbytes for tensor in state.tensors if tensor.device == device and tensor.layout == torch.strided)
