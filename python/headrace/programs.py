"""A model's plans: built once for each graph, and run on PyTorch's tensors."""

import itertools
import math
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import torch

from headrace import _core, devices, spill, waiting
from headrace.budget import Tenancy
from headrace.capture.lazy import TensorSpec
from headrace.errors import HeadraceWarning
from headrace.gradients.program import TrainingProgram, Wish
from headrace.plans import Plan
from headrace.reporting import Report
from headrace.sizes import format_bytes
from headrace.vulkan.copies import Copies
from headrace.vulkan.plans import MirroredPlan

# A model with fallbacks needs a plan for each native region, so the bound is on their kernels: some 60 SDXL sizes.
MAX_CACHED_KERNELS = 60_000
# What a plan holds beside its kernels counts as this many more, or tiny plans would pile up by the ten thousand.
_KERNELS_FOR_A_PLAN = 20
NO_FP8_NOTE = 'precision="fp8" needs an H100, H200, RTX 40 or RTX 50 GPU, so the model keeps its own precision'


@dataclass(frozen=True)
class Policy:
    tenancy: Tenancy | None = None
    guards_overflow: bool = False
    """Check float16 results, at the cost of a wait for the device, and redo overflowed work in float32."""
    vulkan: torch.device | None = None
    """Run on this Vulkan device, wherever the tensors are."""
    allows_fp8: bool = False
    """At inference, large products and attention may round their operands to fp8."""


class Program:
    """One graph, planned for one device."""

    def __init__(self, programs: "Programs", graph: _core.Graph, outputs: Sequence[TensorSpec], guarded: bool) -> None:
        self.counted_kernels = 0
        """What it counts against the cache's bound."""
        self._device = programs.device
        self._report = programs.report
        self._tenancy = programs.policy.tenancy
        self._outputs = outputs
        on_device = graph if programs.copies is None else _core.Mirror.for_device(graph)
        plan = Plan(on_device, programs.engine, self._tenancy, self._report)
        self._plan = plan if programs.copies is None else MirroredPlan(plan, graph, programs.copies)
        self.is_guarded = guarded
        """It waits for its results, to check them for overflow, and may warn."""
        self._widened: Plan | MirroredPlan | None = None

    @property
    def kernels(self) -> Counter[str]:
        return self._plan.kernels

    def run(self, inputs: Sequence[int], numbers: Sequence[float], weight_bytes: int) -> list[torch.Tensor]:
        """Takes the inputs' addresses, and returns new tensors that belong to the caller."""
        try:
            outputs = self._allocate_outputs()
        except torch.OutOfMemoryError:
            if self._tenancy is None or self._device.type == "cpu" or isinstance(self._plan, MirroredPlan):
                raise
            self._tenancy.note_cramped()
            self._tenancy.budget.wake_idle(self._device, self._output_bytes(), inputs)
            outputs = self._allocate_outputs()
        addresses = [output.data_ptr() for output in outputs]
        self._plan.launch(inputs, addresses, numbers, weight_bytes)
        self._report.kernels.update(self._plan.kernels)
        if self.is_guarded and not _all_finite(outputs):
            self._widened = self._widened or self._plan.widened()
            self._widened.launch(inputs, addresses, numbers, weight_bytes)
            self._note_overflow(mended=_all_finite(outputs))
        waiting.note(outputs)
        return outputs

    def _output_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, _, dtype in self._outputs)

    def _allocate_outputs(self) -> list[torch.Tensor]:
        try:
            return [
                torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
                for shape, strides, dtype in self._outputs
            ]
        except RuntimeError as error:
            # PyTorch's CPU allocator has no error class of its own.
            if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
                raise
            raise devices.TorchOutOfMemoryError(
                f"This call's results take {format_bytes(self._output_bytes())}, which {self._device} has no room "
                "for. Use a smaller size or batch, or free some memory."
            ) from error

    def release(self) -> None:
        for plan in filter(None, (self._plan, self._widened)):
            plan.release()

    def _note_overflow(self, mended: bool) -> None:
        note = (
            "the VAE overflowed float16 and was run again in float32; load it in bfloat16 to save that time"
            if mended
            else "the VAE's result holds NaN or infinity even in float32, so its input or its weights do"
        )
        if not mended or note not in self._report.notes:
            warnings.warn(f"Headrace: {note}.", HeadraceWarning, stacklevel=2)
        self._report.notes[note] += 1


_Kind = TypeVar("_Kind", Program, TrainingProgram)


def _all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    # A sum needs no memory, and float32 cannot overflow on float16 terms.
    return all(bool(tensor.sum(dtype=torch.float32).isfinite()) for tensor in tensors if tensor.is_floating_point())


class Programs:
    """The programs of one model on one device, found by their graph's structure. The least recently used go first."""

    def __init__(self, device: torch.device, policy: Policy, report: Report) -> None:
        self.device = device
        self.engine = policy.vulkan or (devices.engine_for(device) if policy.tenancy else device)
        """Where the work is done. The tensors are on `device`."""
        self.engine_device = devices.open_device(self.engine)
        self.hardware = self.engine_device.description()
        self._has_fp8 = self.engine_device.has_fp8()
        self.copies: Copies | None = None
        if policy.tenancy and self.engine.type == "vulkan":
            self.copies = Copies(policy.tenancy, device, self.engine)
        else:
            index = device.index if device.type == "cuda" else -1
            _core.give_back_to_torch(self.engine_device, index, spill.is_enabled())
        self.policy = policy
        self.report = report
        self._programs: OrderedDict[object, Program | TrainingProgram] = OrderedDict()
        self._kernel_count = 0
        self._lock = threading.Lock()

    def get(
        self, graph: _core.Graph, outputs: Sequence[TensorSpec], reads_float16: bool, trains: bool = False
    ) -> Program:
        """`trains`: other regions of the same call may need gradients."""
        wants_fp8 = self.policy.allows_fp8 and not trains
        if wants_fp8 and not self._has_fp8:
            self._note_no_fp8()
        in_fp8 = wants_fp8 and self._has_fp8
        guarded = self.policy.guards_overflow and reads_float16
        return self._find(
            (graph.key(), in_fp8), lambda: Program(self, graph.allowing_fp8() if in_fp8 else graph, outputs, guarded)
        )

    def get_for_training(self, graph: _core.Graph, outputs: Sequence[TensorSpec], wish: Wish) -> TrainingProgram:
        return self._find(
            (graph.key(), wish),
            lambda: TrainingProgram(graph, outputs, wish, self.device, self.policy.tenancy, self.report),
        )

    def _note_no_fp8(self) -> None:
        if NO_FP8_NOTE not in self.report.notes:
            warnings.warn(f"Headrace: {NO_FP8_NOTE}.", HeadraceWarning, stacklevel=1)
            self.report.notes[NO_FP8_NOTE] = 1

    def _find(self, key: object, make: Callable[[], _Kind]) -> _Kind:
        with self._lock:
            if key not in self._programs:
                program = make()
                # A program that is fitted to memory has its kernels only once it has run.
                for recent in (*itertools.islice(reversed(self._programs.values()), 1), program):
                    count = recent.kernels.total() + _KERNELS_FOR_A_PLAN
                    self._kernel_count += count - recent.counted_kernels
                    recent.counted_kernels = count
                self._programs[key] = program
                self.report.plans += 1
                while self._kernel_count > MAX_CACHED_KERNELS and len(self._programs) > 1:
                    self._kernel_count -= self._programs.popitem(last=False)[1].counted_kernels
            self._programs.move_to_end(key)
            return cast(_Kind, self._programs[key])

    def release(self) -> None:
        """Gives back the working memory, and keeps the plans."""
        with self._lock:
            for program in self._programs.values():
                program.release()
