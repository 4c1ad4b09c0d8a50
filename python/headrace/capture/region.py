"""A native region: the graph that capture is building, until a value is needed and it has to run."""

import weakref

import torch

from headrace import _core
from headrace.capture.lazy import ENGINE_DTYPES, Lazy, require
from headrace.capture.placeholder import Placeholder, become_real
from headrace.capture.recorder import Recorder
from headrace.capture.tape import NativeStep, ViewStep
from headrace.programs import Programs

ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)


class Region:
    def __init__(self, programs: Programs, recorder: Recorder) -> None:
        self.graph = _core.Graph()
        self.placeholders: list[weakref.ref[Placeholder]] = []
        self._programs = programs
        self._recorder = recorder
        self._inputs: dict[int, Lazy] = {}
        self._input_slots: list[int] = []
        self._input_addresses: list[int] = []
        self._numbers: list[float] = []

    def input(self, tensor: torch.Tensor) -> Lazy:
        """A tensor that has values, read where it lies."""
        require(type(tensor) in ORDINARY_TYPES and not (tensor.requires_grad and torch.is_grad_enabled()))
        if lazy := self._inputs.get(id(tensor)):
            return lazy
        require(tensor.device == self._programs.device and tensor.dtype in ENGINE_DTYPES)
        require(tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_neg())
        shape, strides, address = tuple(tensor.shape), tensor.stride(), tensor.data_ptr()
        require(address != 0 and address % tensor.itemsize == 0)
        slot = self._recorder.slot_of(tensor)
        value = self.graph.input(
            ENGINE_DTYPES[tensor.dtype], shape, strides, address, slot < self._recorder.model_tensor_count
        )
        lazy = self._inputs[id(tensor)] = Lazy(self.graph, value, shape, strides, tensor.dtype)
        lazy.real = tensor
        self._input_slots.append(slot)
        self._input_addresses.append(address)
        return lazy

    def number(self, number: float, dtype: _core.DType) -> int:
        """A Python number, as an input, so that another value keeps the plan."""
        value = self.graph.number(dtype)
        self._numbers.append(number)
        return value

    def run(self, weight_bytes: int) -> None:
        """Computes every placeholder that Python still holds, and makes it real."""
        held = [placeholder for reference in self.placeholders if (placeholder := reference()) is not None]
        roots = list(
            {id(root): root for it in held for root in [it._lazy.root or it._lazy] if root.real is None}.values()
        )
        if roots:
            self._compute(roots, {id(it._lazy): it for it in held}, weight_bytes)
        for placeholder in held:
            if type(placeholder) is Placeholder:
                self._make_view(placeholder)

    def _compute(self, roots: list[Lazy], holders: dict[int, Placeholder], weight_bytes: int) -> None:
        for root in roots:
            self.graph.output(root.value, root.strides)
        reads_float16 = any(lazy.dtype == torch.float16 for lazy in self._inputs.values())
        outputs = [(it.shape, it.strides, it.dtype) for it in roots]
        program = self._programs.get(self.graph, outputs, reads_float16, weight_bytes)
        step = NativeStep(program, self._input_slots, [], self._numbers, weight_bytes)
        for root, output in zip(roots, program.run(self._input_addresses, self._numbers, weight_bytes), strict=True):
            holder = holders.get(id(root))
            root.real = output if holder is None else become_real(holder, output)
            step.writes.append(self._recorder.add(root.real))
        self._recorder.steps.append(step)

    def _make_view(self, placeholder: Placeholder) -> None:
        lazy = placeholder._lazy
        base = (lazy.root or lazy).real
        assert base is not None
        step = ViewStep([self._recorder.slot_of(base)], [], lazy.shape, lazy.strides, lazy.offset)
        step.writes.append(self._recorder.add(become_real(placeholder, step.view_of(base))))
        self._recorder.steps.append(step)
