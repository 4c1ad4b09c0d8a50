"""Runs the calls of one accelerated model: replayed where that is safe, else traced, else plain."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace._core import Snapshot
from headrace.capture import fingerprint, functions
from headrace.capture.placeholder import real_tensor
from headrace.capture.recorder import DRAWS_RANDOM_NUMBERS, Recorder
from headrace.capture.tape import StaleTapeError, Tape
from headrace.capture.tracer import CannotTraceError, Tracer, is_tracing, reason_to_stand_aside
from headrace.errors import DeviceError, Error, HeadraceWarning
from headrace.gradients.timeline import TIMELINE
from headrace.hosts import home_device
from headrace.programs import Policy, Programs
from headrace.reporting import Report
from headrace.shelf import Shelf, share_a_tensor
from headrace.tally import Tally

_NO_GRADIENTS_ON_VULKAN = "Vulkan computes no gradients, and they are on; for inference, use torch.no_grad()"


class Runner:
    def __init__(self, model: torch.nn.Module, policy: Policy, replay: bool, report: Report) -> None:
        self.report = report
        self.paused = 0
        self.tenancy = policy.tenancy
        self._model = model
        self._policy = policy
        self._replay = replay
        self.tally = Tally(report, type(model).__name__)
        self._lock = threading.Lock()
        # Traces take turns, since a model may keep placeholders in its attributes meanwhile.
        self._trace_lock = threading.Lock()
        self._programs: dict[torch.device, Programs | str] = {}
        self.forget()

    def forget(self) -> None:
        self.yield_to_pytorch()
        self._programs = {}
        self._shelf = Shelf()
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
            self.report.backend, self.report.hardware = programs.engine.type, programs.hardware
        return programs

    def release(self, keep: torch.device | None = None) -> None:
        """Gives back the working memory on every device but `keep`. Tapes and plans stay."""
        for device, programs in list(self._programs.items()):
            if device != keep and isinstance(programs, Programs):
                programs.release()

    def engines(self) -> list[torch.device]:
        return [programs.engine for programs in list(self._programs.values()) if isinstance(programs, Programs)]

    def yield_to_pytorch(self) -> None:
        """Puts back the weights that left their card to make room for Vulkan's copies."""
        for programs in list(self._programs.values()):
            if isinstance(programs, Programs) and programs.copies:
                programs.copies.yield_to_pytorch()

    def call(self, method: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.paused or is_tracing():
            return function(*args, **kwargs)
        with self.tenancy or contextlib.nullcontext():
            return self._call(method, function, args, kwargs)

    def _call(self, method: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if reason := self._reason_for_plain or reason_to_stand_aside():
            return self._run_plain(reason, function, args, kwargs)
        call = fingerprint.snapshot_call(method, args, kwargs)
        programs = self.programs_on(self._device_for(call))
        if isinstance(programs, str):
            return self._run_plain(programs, function, args, kwargs, warn=False)
        with TIMELINE.inside(programs.device):
            return self._run(programs, call, method, function, args, kwargs)

    def _run(
        self,
        programs: Programs,
        call: Snapshot,
        method: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        snapshot = functools.cache(lambda: fingerprint.snapshot_model(self._model))
        start = functools.partial(self._shelf.guess, call)
        guess = programs.copies.guess(start, snapshot) if programs.copies else start()
        state = snapshot()
        if guess is not None and not guess.holds_for(state, call):
            guess = None
        if guess is not None and guess.started is None:
            self.tally.replay(guess.tape)
            return guess.result
        if programs.copies:
            if torch.is_grad_enabled() and (state.needs_grad or call.needs_grad):
                return self._run_plain(_NO_GRADIENTS_ON_VULKAN, function, args, kwargs)
            while programs.copies.follow(state):
                state = fingerprint.snapshot_model(self._model)
        tape = self._shelf.find(state.digest, call)
        if self.tenancy and self.tenancy.follow(state, programs.engine, is_new=tape is None):
            guess = None
            state = fingerprint.snapshot_model(self._model)
            tape = self._shelf.find(state.digest, call)
        if isinstance(tape, Tape) and not share_a_tensor(state, call):
            try:
                started = guess.started if guess and guess.tape is tape else None
                result = tape.replay(state.tensors, state.addresses, call.tensors, started)
            except StaleTapeError as error:
                tape = f"the shape that {functions.name_of(error.args[0])} returns depends on values"
                self._shelf.file(state, call, tape)
            else:
                self._shelf.remember_weights(state, programs.engine)
                self.tally.replay(tape)
                return result
        recorder = Recorder(state, call, programs.device)
        if isinstance(tape, str) or not self._replay:
            recorder.forbid_replay(tape if isinstance(tape, str) else "replay=False was asked for")
        try:
            with self._trace_lock:
                weight_bytes = self._weight_bytes(state, programs.device)
                result = self._trace(Tracer(self._model, programs, recorder, weight_bytes), function, args, kwargs)
                new_tape = recorder.finish(self._model, result, lambda: fingerprint.snapshot_call(method, args, kwargs))
        except CannotTraceError as error:
            self._reason_for_plain = str(error)
            return self._run_plain(str(error), function, args, kwargs)
        if new_tape is not None:
            self._shelf.file(state, call, new_tape)
            self._shelf.remember_weights(state, programs.engine)
        elif recorder.obstacle == DRAWS_RANDOM_NUMBERS:
            # A model that seeds a generator leaves it as it found it from the second call on.
            self._shelf.file(state, call, recorder.obstacle)
        self.tally.capture(recorder)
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

    def _run_plain(
        self, reason: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], warn: bool = True
    ) -> Any:
        self.tally.plain_call(reason, warn)
        self.yield_to_pytorch()
        return function(*args, **kwargs)

    def _weight_bytes(self, state: Snapshot, device: torch.device) -> int:
        """What the weights count against the budget: nothing on the CPU, where it bounds working memory."""
        if device.type == "cpu":
            return 0
        return sum(it.nbytes for it in state.tensors if it.device == device and it.layout == torch.strided)
