"""A captured call as a list of steps over numbered tensors, which can be run again without the model's Python.

The slots hold the model's tensors, then the call's, in the order of their snapshots, and then what the steps make. A
tape holds no tensor itself, so it keeps no memory alive and serves any weights of the same layout.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace import waiting
from headrace.capture.lazy import TensorSpec
from headrace.capture.templates import Template, tensors_in
from headrace.gradients.passes import Pass
from headrace.gradients.program import TrainingProgram
from headrace.programs import Program

Slots = list[Any]


class StaleTapeError(Exception):
    """A function that PyTorch runs gave another shape than at capture: the shape depends on values."""


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


@dataclass
class NativeStep:
    program: Program
    reads: list[int]
    writes: list[int]
    numbers: list[float]
    weight_bytes: int
    offsets_bytes: dict[int, int]
    """Of the inputs that begin part-way into their tensor."""

    def run(self, slots: Slots, model_addresses: Sequence[int]) -> Sequence[torch.Tensor]:
        count = len(model_addresses)
        inputs = [model_addresses[slot] if slot < count else slots[slot].data_ptr() for slot in self.reads]
        for index, offset_bytes in self.offsets_bytes.items():
            inputs[index] += offset_bytes
        return self.program.run(inputs, self.numbers, self.weight_bytes)


@dataclass
class TrainingStep:
    program: TrainingProgram
    reads: list[int]
    writes: list[int]
    numbers: list[float]
    weight_bytes: int
    offsets_bytes: dict[int, int]

    def start(self, starts: list[int]) -> Pass:
        """Takes the addresses of the tensors that it reads."""
        started, report = Pass(self.program, starts, self.offsets_bytes, self.numbers), self.program.report
        report.peak_bytes = max(report.peak_bytes, started.schedule.lease_bytes + self.weight_bytes)
        report.recomputed_stretches = max(report.recomputed_stretches, started.schedule.step.stretches() - 1)
        return started

    def run(self, slots: Slots, _model_addresses: Sequence[int]) -> Sequence[torch.Tensor]:
        tensors = [slots[slot] for slot in self.reads]
        return self.start([tensor.data_ptr() for tensor in tensors]).outputs_of(tensors)


@dataclass
class DropoutStep:
    """Draws from the user's generator exactly what dropout would on such a tensor, and gives what it would keep."""

    reads: list[int]
    writes: list[int]
    spec: TensorSpec
    device: torch.device
    probability: float

    def run(self, _slots: Slots, _model_addresses: Sequence[int]) -> Sequence[torch.Tensor]:
        shape, strides, dtype = self.spec
        ones = torch.empty_strided(shape, strides, dtype=dtype, device=self.device).fill_(1)
        return [torch.dropout(ones, self.probability, True) != 0]


@dataclass
class ViewStep:
    reads: list[int]
    writes: list[int]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    needs_gradient: bool

    def view_of(self, base: torch.Tensor) -> torch.Tensor:
        if self.needs_gradient:
            with torch.enable_grad():
                return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)
        return base.detach().as_strided(self.shape, self.strides, base.storage_offset() + self.offset)

    def run(self, slots: Slots, _model_addresses: Sequence[int]) -> Sequence[torch.Tensor]:
        return [self.view_of(slots[self.reads[0]])]


@dataclass
class TorchStep:
    function: Callable[..., Any]
    arguments: Template
    reads: list[int]
    writes: list[int]
    results: list[TensorSpec]

    def run(self, slots: Slots, _model_addresses: Sequence[int]) -> Sequence[torch.Tensor]:
        args, kwargs = self.arguments(slots)
        results = list(tensors_in(self.function(*args, **kwargs)))
        if list(map(spec_of, results)) != self.results:
            raise StaleTapeError(self.function)
        waiting.note(results, tensors_in((args, kwargs)))
        return results


Step = NativeStep | TrainingStep | DropoutStep | ViewStep | TorchStep


@dataclass
class Tape:
    steps: list[Step]
    result: Template
    result_slots: set[int]
    slot_count: int
    model_tensor_count: int
    native_ops: int
    fallback_ops: Counter[str]
    anchors: object
    """Keeps alive the objects whose addresses are in the digests under which this tape is filed."""
    needs_only_addresses: bool = field(init=False)
    """It has no effect but its result, and touches the model's tensors only through the engine."""

    def __post_init__(self) -> None:
        last_read = {slot: index for index, step in enumerate(self.steps) for slot in (*step.writes, *step.reads)}
        self._dead_after: list[list[int]] = [[] for _ in self.steps]
        for slot, index in last_read.items():
            if slot >= self.model_tensor_count and slot not in self.result_slots:
                self._dead_after[index].append(slot)
        viewed = [step.reads[0] for step in self.steps if isinstance(step, ViewStep)]
        has_effects = any(
            step.program.is_guarded if isinstance(step, NativeStep) else not isinstance(step, ViewStep)
            for step in self.steps
        )
        self.needs_only_addresses = not has_effects and all(
            slot >= self.model_tensor_count for slot in (*viewed, *self.result_slots)
        )

    def start(self, model_addresses: Sequence[int], call_tensors: Sequence[torch.Tensor]) -> Pass | None:
        """Queues the first step, if that is a training step, which has no effect but its result."""
        if not (self.steps and isinstance(step := self.steps[0], TrainingStep)):
            return None
        count = len(model_addresses)
        return step.start(
            [model_addresses[it] if it < count else call_tensors[it - count].data_ptr() for it in step.reads]
        )

    def replay(
        self,
        model_tensors: Sequence[object],
        model_addresses: Sequence[int],
        call_tensors: Sequence[torch.Tensor],
        started: Pass | None = None,
    ) -> Any:
        slots: Slots = [*model_tensors, *call_tensors]
        slots += [None] * (self.slot_count - len(slots))
        for step, dead in zip(self.steps, self._dead_after, strict=True):
            made = started.outputs_of([slots[it] for it in step.reads]) if started else step.run(slots, model_addresses)
            for slot, tensor in zip(step.writes, made, strict=True):
                slots[slot] = tensor
            made, started = (), None
            for slot in dead:
                slots[slot] = None
        return self.result(slots)
