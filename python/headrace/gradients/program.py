"""A region's forward and backward passes, planned together for one device."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from headrace import _core, devices
from headrace.budget import Tenancy
from headrace.capture.lazy import TORCH_DTYPES, TensorSpec
from headrace.gradients import leases
from headrace.reporting import Report
from headrace.sizes import format_bytes

# Each bucket is an autograd node. More of them let DistributedDataParallel start sending sooner.
BUCKET_COUNT = 12
LEAST_BUCKET_BYTES = 32 << 20


@dataclass(frozen=True)
class Wish:
    """What a call asks of its backward pass."""

    sources: tuple[int, ...]
    """The graph's inputs that want a gradient."""
    source_bytes: int
    saves_memory: bool
    limit_bytes: int | None
    """For the working memory."""


@dataclass
class Phase:
    """A part of the backward pass, which takes some outputs' gradients and ends with a bucket of others."""

    number: int
    seeds: list[int] = field(default_factory=list)
    """Positions among all the seeds."""
    targets: list[tuple[bool, int]] = field(default_factory=list)
    """Whether each gradient is of an output rather than an input, and that one's index."""
    first_target: int = 0
    views: list[tuple[torch.dtype, Sequence[int], Sequence[int], int]] = field(default_factory=list)
    """Where each lies in the bucket: dtype, shape, strides and offset in elements."""
    offsets_bytes: list[int] = field(default_factory=list)
    bucket_bytes: int = 0

    def add_target(self, target: tuple[bool, int], dtype: torch.dtype, shape: list[int], strides: list[int]) -> None:
        self.targets.append(target)
        self.views.append((dtype, shape, strides, self.bucket_bytes // dtype.itemsize))
        self.offsets_bytes.append(self.bucket_bytes)
        self.bucket_bytes += -(-math.prod(shape) * dtype.itemsize // leases.ALIGNMENT_BYTES) * leases.ALIGNMENT_BYTES


class Schedule:
    """One way to run the passes, with as much recomputation as its limit took."""

    def __init__(self, graph: _core.Graph, device: torch.device, wish: Wish, limit_bytes: int | None) -> None:
        bucket_bytes = max(wish.source_bytes // BUCKET_COUNT, LEAST_BUCKET_BYTES)
        self.step = _core.TrainingStep(
            devices.open_device(device), graph, wish.sources, bucket_bytes, limit_bytes, wish.saves_memory
        )
        self.lease_bytes = self.step.lease_bytes()
        self.inputs_read, self.inputs_read_later = self.step.inputs_read_from(0), self.step.inputs_read_from(1)
        self.seed_outputs = [output for output, _ in self.step.seeds()]
        self.phases: list[Phase] = []
        for position, (is_output, index, number, dtype, shape, strides) in enumerate(self.step.targets()):
            if number > len(self.phases):
                self.phases.append(Phase(number, first_target=position))
            self.phases[-1].add_target((is_output, index), TORCH_DTYPES[dtype], shape, strides)
        for position, (_, number) in enumerate(self.step.seeds()):
            self.phases[number - 1].seeds.append(position)
        self.kernels = [Counter(self.step.kernel_names(number)) for number in range(len(self.phases) + 1)]
        self._reached: dict[tuple[int, ...], list[bool]] = {}

    def targets_reached_by(self, seeds: tuple[int, ...]) -> list[bool]:
        if seeds not in self._reached:
            self._reached[seeds] = self.step.targets_reached_by(seeds)
        return self._reached[seeds]


class TrainingProgram:
    def __init__(
        self,
        graph: _core.Graph,
        outputs: Sequence[TensorSpec],
        wish: Wish,
        device: torch.device,
        tenancy: Tenancy | None,
        report: Report,
    ) -> None:
        self.counted_kernels = 0
        self.outputs = outputs
        self.device = device
        self.tenancy = tenancy
        self.report = report
        self.input_specs: list[TensorSpec] = []
        self._graph = graph
        self._wish = wish
        self._schedule = self._fit(wish.limit_bytes, "memory_budget leaves", "Raise memory_budget")

    @property
    def kernels(self) -> Counter[str]:
        return sum(self._schedule.kernels, Counter())

    def release(self) -> None:
        self._schedule.step.release()

    def lease(self, inputs: Sequence[int]) -> tuple[Schedule, leases.Lease]:
        """On a full GPU, plans again with more recomputation."""
        try:
            return self._schedule, leases.take(self._schedule.lease_bytes, self.tenancy, self.device, inputs)
        except torch.OutOfMemoryError:
            if self.device.type != "cuda":
                raise
            torch.cuda.empty_cache()
        gradient_bytes = sum(phase.bucket_bytes for phase in self._schedule.phases)
        free_bytes = devices.open_device(self.device).free_bytes()
        room_bytes = min(free_bytes * 15 // 16 - gradient_bytes, self._schedule.lease_bytes)
        self._schedule = self._fit(room_bytes, "beside the gradients the GPU has", "Free some memory")
        self.report.plans += 1
        return self._schedule, leases.take(self._schedule.lease_bytes, self.tenancy, self.device, inputs)

    def _fit(self, limit_bytes: int | None, what_has_room: str, remedy: str) -> Schedule:
        schedule = Schedule(self._graph, self.device, self._wish, limit_bytes)
        if limit_bytes is not None and schedule.lease_bytes > limit_bytes:
            raise devices.TorchOutOfMemoryError(
                f"This training step needs {format_bytes(schedule.lease_bytes)} of working memory with all the "
                f"recomputation that helps, but {what_has_room} {format_bytes(max(limit_bytes, 0))}. {remedy}, or use "
                "a smaller size or batch."
            )
        return schedule
