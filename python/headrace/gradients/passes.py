"""One forward pass of a region, and the autograd nodes through which its backward pass runs."""

from collections.abc import Sequence
from typing import Any

import torch

from headrace import devices, profiler
from headrace.capture.strides import span_of
from headrace.errors import UsageError
from headrace.gradients import leases
from headrace.gradients.program import Phase, TrainingProgram
from headrace.gradients.timeline import TIMELINE

_VECTOR_BYTES = 16


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _as_laid_out(gradient: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    gradient = gradient.to_dense().resolve_neg()
    if gradient.stride() == strides and gradient.data_ptr() % _VECTOR_BYTES == 0:
        return gradient
    return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)


class Pass:
    """Queues the forward pass as it is made. For that it needs only addresses, so it can run on a guess."""

    def __init__(
        self, program: TrainingProgram, starts: list[int], offsets_bytes: dict[int, int], numbers: Sequence[float]
    ) -> None:
        self.schedule, self.lease = program.lease(starts)
        self._program = program
        self._starts = starts
        self._offsets_bytes = offsets_bytes
        self._numbers = numbers
        self._tensors: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._seeds: dict[int, torch.Tensor] = {}
        self._given_seeds: list[int] = []
        self._next_phase = 0
        self._task: int | None = None
        if session := profiler.thread.session:
            session.note(self.schedule, program.report, program.device, self._time_phases)
        self._outputs = self._forward()
        self.lease.is_waiting = True

    def outputs_of(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Takes the tensors that were read, once. The outputs that need a gradient have a history."""
        program, schedule = self._program, self.schedule
        outputs, self._outputs = self._outputs, []
        # A twin shares the memory and the count of writes, and lets capture see that the model kept nothing.
        self._tensors = [it if type(it) is torch.nn.Parameter else it.detach() for it in tensors]
        self._versions = [*map(_version_of, tensors)]
        if not program.input_specs:
            program.input_specs = [(tuple(it.shape), it.stride(), it.dtype) for it in tensors]
        # The phase that runs last is the first in the chain, and a token makes each wait for the one after it.
        token = None
        with torch.enable_grad():
            for phase in reversed(schedule.phases):
                owners = [(outputs if is_output else tensors)[index] for is_output, index in phase.targets]
                seeded = [schedule.seed_outputs[seed] for seed in phase.seeds]
                token, *results = HeadraceBucket.apply(self, phase, [outputs[it] for it in seeded], token, *owners)
                for index, result in zip(seeded, results, strict=True):
                    outputs[index] = result
        return outputs

    def inputs(self) -> list[tuple[int, torch.Tensor]]:
        """Those that a repeat of the forward pass would read, with their positions."""
        return [(index, self._tensors[index]) for index in self.schedule.inputs_read] if self._tensors else []

    def keep_copy(self, index: int) -> None:
        """Of an input that is about to be written to."""
        tensor = self._tensors[index].detach()
        span = tensor.as_strided((span_of(tensor),), (1,)).clone()
        self._tensors[index] = span.as_strided(tensor.shape, tensor.stride())
        self._versions[index] = _version_of(span)

    def _forward(self) -> list[torch.Tensor]:
        outputs = self._new_outputs()
        self._seeds, self._given_seeds = {}, []
        self._launch(0, [output.data_ptr() for output in outputs])
        return outputs

    def _new_outputs(self) -> list[torch.Tensor]:
        program = self._program
        return [torch.empty_strided(*spec[:2], dtype=spec[2], device=program.device) for spec in program.outputs]

    def _time_phases(self, repeats: int) -> list[Any]:
        """All at once, and before the real pass, since timing spoils what the lease holds."""
        step, outputs = self.schedule.step, self._new_outputs()
        launches = step.profile(0, *self._arguments([output.data_ptr() for output in outputs]), repeats)
        self._seeds = {seed: outputs[index] for seed, index in enumerate(self.schedule.seed_outputs)}
        for phase in self.schedule.phases:
            bucket = leases.allocate(phase.bucket_bytes, self._program.device)
            targets = [bucket.data_ptr() + offset for offset in phase.offsets_bytes]
            launches += step.profile(phase.number, *self._arguments(targets), repeats)
        return launches

    def backward(self, phase: Phase, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        if (task := torch._C._current_graph_task_id()) != self._task:
            self._begin(task)
        # Earlier phases have no part in this backward pass if only a value from the middle of the model was used.
        for skipped in self.schedule.phases[self._next_phase - 1 : phase.number - 1]:
            self._run(skipped, [None] * len(skipped.seeds))
        bucket = self._run(phase, gradients)
        typed = {dtype: bucket.view(dtype) for dtype in {view[0] for view in phase.views}}
        start_bytes = int(bucket.storage_offset())
        results: list[torch.Tensor | None] = [
            typed[dtype].as_strided(shape, strides, start_bytes // dtype.itemsize + offset)
            for dtype, shape, strides, offset in phase.views
        ]
        if len(self._given_seeds) < len(self._seeds):
            # As in plain, what the loss does not depend on gets None, which an optimizer tells from zeros.
            reached = self.schedule.targets_reached_by(tuple(self._given_seeds))[phase.first_target :]
            results = [result if is_reached else None for result, is_reached in zip(results, reached, strict=False)]
        if phase is self.schedule.phases[-1]:
            self._end()
        return results

    def _begin(self, task: int) -> None:
        if not self._tensors:
            raise UsageError(
                "Trying to backward through the graph a second time, but its saved values have been freed. Pass "
                "retain_graph=True to the first backward."
            )
        # A backward pass overwrites what the forward pass saved, so another has to start from the inputs.
        is_repeat = not self.lease.resume() or self._task is not None
        self._follow_inputs(self.schedule.inputs_read if is_repeat else self.schedule.inputs_read_later)
        if is_repeat:
            if self.lease.memory is None:
                program = self._program
                self.lease = leases.take(self.schedule.lease_bytes, program.tenancy, program.device, self._starts)
            self._forward()
        self._task = task

    def _follow_inputs(self, indices: Sequence[int]) -> None:
        """A weight may have moved since the forward pass, but must be what it was."""
        for index in indices:
            tensor = self._tensors[index]
            if _version_of(tensor) != self._versions[index]:
                raise UsageError(
                    "One of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"a {tensor.dtype} tensor of shape {list(tensor.shape)}. Change it after backward, or pass a copy."
                )
            if (start := tensor.data_ptr()) == self._starts[index]:
                continue
            is_alike = (tuple(tensor.shape), tensor.stride(), tensor.dtype) == self._program.input_specs[index]
            if not (start and is_alike and tensor.device == self._program.device) or start % _VECTOR_BYTES:
                raise UsageError(
                    f"A weight of shape {list(self._program.input_specs[index][0])} was converted, offloaded or freed "
                    "between the forward and the backward pass. Keep it as it is until backward has run."
                )
            self._starts[index] = start

    def _run(self, phase: Phase, gradients: Sequence[torch.Tensor | None]) -> torch.Tensor:
        program = self._program
        for seed, gradient in zip(phase.seeds, gradients, strict=True):
            shape, strides, dtype = program.outputs[self.schedule.seed_outputs[seed]]
            if gradient is None:
                self._seeds[seed] = torch.empty_strided(shape, strides, dtype=dtype, device=program.device).zero_()
            else:
                self._seeds[seed] = _as_laid_out(gradient, strides)
                self._given_seeds.append(seed)
        bucket = leases.allocate(phase.bucket_bytes, program.device)
        start = bucket.data_ptr()
        with TIMELINE.inside(program.device):
            self._launch(phase.number, [start + offset for offset in phase.offsets_bytes])
        return bucket

    def _arguments(self, outputs: Sequence[int]) -> tuple[int, list[int], Sequence[int], Sequence[float], int]:
        memory = self.lease.memory
        assert memory is not None
        inputs = self._starts + [0] * len(self.schedule.seed_outputs)
        for index, offset_bytes in self._offsets_bytes.items():
            inputs[index] += offset_bytes
        for seed, tensor in self._seeds.items():
            inputs[len(self._starts) + seed] = tensor.data_ptr()
        return memory.data_ptr(), inputs, outputs, self._numbers, devices.current_stream(self._program.device)

    def _launch(self, number: int, outputs: Sequence[int]) -> None:
        program, step = self._program, self.schedule.step
        replays = step.replays()
        step.run(number, *self._arguments(outputs))
        self._next_phase = number + 1
        program.report.graph_launches += step.replays() - replays
        program.report.kernels.update(self.schedule.kernels[number])

    def _end(self) -> None:
        self.lease.memory, self._seeds = None, {}
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._tensors = []
        self._program.report.backward_passes += 1
        TIMELINE.follow(self._program.report)


class HeadraceBucket(torch.autograd.Function):
    """Gives a history to outputs that exist already. Its backward is one phase."""

    @staticmethod
    def forward(ctx: Any, run: Pass, phase: Phase, outputs: list[torch.Tensor], *owners: Any) -> Any:
        ctx.run, ctx.phase, ctx.has_token = run, phase, owners[0] is not None
        ctx.set_materialize_grads(False)
        ctx.device = owners[1].device
        return torch.empty(0, device=ctx.device), *outputs

    @staticmethod
    def backward(ctx: Any, _token: torch.Tensor | None, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UsageError(
                "Headrace has no double backward (create_graph=True). Leave this model plain, or call "
                "headrace.restore on it first."
            )
        if any(it is not None and not torch._C._has_storage(it) for it in gradients):
            raise UsageError(
                "Headrace cannot take a batch of gradients at once. Pass vectorize=False or is_grads_batched=False, or "
                "call headrace.restore on this model first."
            )
        token = torch.empty(0, device=ctx.device) if ctx.has_token else None
        return None, None, None, token, *ctx.run.backward(ctx.phase, gradients)
