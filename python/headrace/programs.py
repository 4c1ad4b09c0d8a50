"""A model's plans: built once for each graph, and run on PyTorch's tensors."""

import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from headrace import _core, devices, spill
from headrace.budget import Tenancy
from headrace.errors import HeadraceWarning, OutOfMemoryError
from headrace.reporting import Report

# A model with fallbacks needs a plan for each native region, so the bound is on their kernels: some 60 SDXL sizes.
MAX_CACHED_KERNELS = 60_000

TensorSpec = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""Shape, strides and dtype."""


@dataclass(frozen=True)
class Policy:
    tenancy: Tenancy | None = None
    guards_overflow: bool = False
    """Check float16 results, at the cost of a wait for the device, and redo overflowed work in float32."""


class Program:
    """One graph, planned for one device."""

    def __init__(self, programs: "Programs", graph: _core.Graph, outputs: Sequence[TensorSpec], guarded: bool) -> None:
        self._device = programs.device
        self._engine_device = programs.engine_device
        self._report = programs.report
        self._tenant = programs.policy.tenancy.tenant(self._device) if programs.policy.tenancy else None
        self._outputs = outputs
        self.executable = self._plan(graph)
        self.kernels = Counter(self.executable.kernel_names())
        self._guarded_graph = graph if guarded else None
        self._widened: _core.Executable | None = None

    def _plan(self, graph: _core.Graph) -> _core.Executable:
        if self._tenant is None:
            return _core.Executable(self._engine_device, graph)
        return _core.Executable(self._tenant, graph)

    def run(self, inputs: Sequence[int], numbers: Sequence[float], weight_bytes: int) -> list[torch.Tensor]:
        """Takes the inputs' addresses, and returns new tensors that belong to the caller."""
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self._outputs
        ]
        self._launch(self.executable, inputs, outputs, numbers, weight_bytes)
        self._report.kernels.update(self.kernels)
        if self._guarded_graph is not None and not _all_finite(outputs):
            if self._widened is None:
                self._widened = self._plan(self._guarded_graph.widened())
            self._launch(self._widened, inputs, outputs, numbers, weight_bytes)
            self._note_overflow(mended=_all_finite(outputs))
        return outputs

    def _launch(
        self,
        executable: _core.Executable,
        inputs: Sequence[int],
        outputs: Sequence[torch.Tensor],
        numbers: Sequence[float],
        weight_bytes: int,
    ) -> None:
        arguments = (inputs, [output.data_ptr() for output in outputs], numbers, devices.current_stream(self._device))
        graph_launches = executable.replays()
        try:
            try:
                executable.run(*arguments)
            except OutOfMemoryError:
                if self._device.type != "cuda":
                    raise
                spill.make_room(
                    executable.arena_bytes() - devices.open_device(self._device).arena_bytes(), self._device.index
                )
                executable.run(*arguments)
        except OutOfMemoryError as error:
            raise devices.TorchOutOfMemoryError(*error.args) from None
        self._report.graph_launches += executable.replays() - graph_launches
        self._report.split_ops += executable.split_ops()
        self._report.streamed_bytes += executable.streamed_bytes()
        held_bytes = executable.held_bytes() + (weight_bytes if self._tenant is None else 0)
        self._report.peak_bytes = max(self._report.peak_bytes, held_bytes)

    def release(self) -> None:
        for executable in filter(None, (self.executable, self._widened)):
            executable.release()

    def _note_overflow(self, mended: bool) -> None:
        note = (
            "the VAE overflowed float16 and was run again in float32; load it in bfloat16 to save that time"
            if mended
            else "the VAE's result holds NaN or infinity even in float32, so its input or its weights do"
        )
        if not mended or note not in self._report.notes:
            warnings.warn(f"Headrace: {note}.", HeadraceWarning, stacklevel=2)
        self._report.notes[note] += 1


def _all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    # A sum needs no memory, and float32 cannot overflow on float16 terms.
    return all(bool(tensor.sum(dtype=torch.float32).isfinite()) for tensor in tensors if tensor.is_floating_point())


class Programs:
    """The programs of one model on one device, found by their graph's structure. The least recently used go first."""

    def __init__(self, device: torch.device, policy: Policy, report: Report) -> None:
        self.device = device
        self.engine_device = devices.open_device(device)
        self.hardware = self.engine_device.description()
        self.policy = policy
        self.report = report
        self._programs: OrderedDict[bytes, Program] = OrderedDict()
        self._kernel_count = 0
        self._lock = threading.Lock()

    def get(self, graph: _core.Graph, outputs: Sequence[TensorSpec], reads_float16: bool) -> Program:
        key = graph.key()
        with self._lock:
            if key not in self._programs:
                program = Program(self, graph, outputs, guarded=self.policy.guards_overflow and reads_float16)
                self._programs[key] = program
                self._kernel_count += program.kernels.total()
                self.report.plans += 1
                while self._kernel_count > MAX_CACHED_KERNELS and len(self._programs) > 1:
                    self._kernel_count -= self._programs.popitem(last=False)[1].kernels.total()
            self._programs.move_to_end(key)
            return self._programs[key]

    def release(self) -> None:
        """Gives back the working memory, and keeps the plans."""
        with self._lock:
            for program in self._programs.values():
                program.release()
