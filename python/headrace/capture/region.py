"""A native region: the graph that capture is building, until a value is needed and it has to run."""

import threading
import weakref
from typing import Any, NamedTuple

import torch

from headrace import _core
from headrace.capture import functions
from headrace.capture.lazy import ENGINE_DTYPES, Lazy, Recipe, UnsupportedError, engine_dtype, require
from headrace.capture.placeholder import Placeholder, Proxy, become_real, make_placeholder, real_tensor
from headrace.capture.rebinding import Rebindings
from headrace.capture.recorder import ORDINARY_TYPES, Recorder
from headrace.capture.strides import Dims
from headrace.capture.tape import NativeStep, TrainingStep, ViewStep
from headrace.gradients import leases
from headrace.gradients.program import Wish
from headrace.programs import Programs


class Mark(NamedTuple):
    """How many of each a region had at some moment."""

    values: int
    inputs: int
    numbers: int
    placeholders: int


class Span(NamedTuple):
    """A run of the graph's nodes."""

    values: range
    inputs: list[int]
    """For each input among them, the place of its tensor in a block's snapshot."""
    numbers: list[float]


class Region:
    # Another thread's fingerprint meets it through a placeholder that the model has stored.
    _fingerprint_attributes = ()

    def __init__(self, programs: Programs, recorder: Recorder, weight_bytes: int, lock: threading.RLock) -> None:
        """`lock` is held while the graph grows or runs, since another thread may ask for a placeholder's values."""
        self.graph = _core.Graph()
        self.is_open = True
        """More nodes may be added."""
        self.rebindings = Rebindings()
        self.tracker: _core.Tracker | None = None
        """From the first input that needs a gradient."""
        self._sources: dict[int, torch.Tensor] = {}
        self._programs = programs
        self._recorder = recorder
        self._weight_bytes = weight_bytes
        self._lock = lock
        self._placeholders: list[weakref.ref[Placeholder]] = []
        self._inputs: dict[object, Lazy] = {}
        self._input_tensors: list[torch.Tensor] = []
        self._input_slots: list[int] = []
        self._input_addresses: list[int] = []
        self._input_offsets_bytes: dict[int, int] = {}
        self._numbers: list[float] = []

    def input(self, tensor: torch.Tensor) -> Lazy:
        """A tensor that has values, read where it lies."""
        # This runs for every weight at every new size, so it reads each attribute once and calls little.
        is_source = torch.is_grad_enabled() and tensor.requires_grad
        if type(tensor) not in ORDINARY_TYPES or (is_source and not self._recorder.trains):
            raise UnsupportedError
        key = (id(tensor),) if is_source else id(tensor)
        if lazy := self._inputs.get(key):
            return lazy
        dtype = tensor.dtype
        is_plain = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_neg()
        if not is_plain or dtype not in ENGINE_DTYPES or tensor.device != self._programs.device:
            raise UnsupportedError
        shape, strides = tuple(tensor.shape), tensor.stride()
        lazy = Lazy(self.graph, self.memory_of(tensor, 0, shape, strides, dtype), shape, strides, dtype)
        lazy.real = tensor
        self._inputs[key] = lazy
        if is_source:
            self.tracker = self.tracker or _core.Tracker()
            self.tracker.add_source(lazy.value)
            self._sources[len(self._input_slots) - 1] = tensor
            self._recorder.has_gradients = True
        return lazy

    def needs_gradient(self, lazy: Lazy) -> bool:
        return self.tracker is not None and self.tracker.needs_gradient(self.graph, lazy.value)

    def memory_of(self, base: torch.Tensor, offset_bytes: int, shape: Dims, strides: Dims, dtype: torch.dtype) -> int:
        """A new input of the graph, in the memory of a tensor that `input` keeps alive."""
        address = base.data_ptr() + offset_bytes
        require(address != 0 and address % dtype.itemsize == 0)
        slot = self._recorder.slot_to_read(base)
        # Only its alignment counts, and a copy of `base` starts aligned.
        place = offset_bytes if self._programs.copies else address
        value = self.graph.input(engine_dtype(dtype), shape, strides, place, self._recorder.is_weight(slot, base))
        if offset_bytes:
            self._input_offsets_bytes[len(self._input_slots)] = offset_bytes
        self._input_slots.append(slot)
        self._input_tensors.append(base)
        self._input_addresses.append(address)
        return value

    def number(self, number: float, dtype: _core.DType) -> int:
        """A Python number, as an input, so that another value keeps the plan."""
        value = self.graph.number(dtype)
        self._numbers.append(number)
        return value

    def placeholder(self, lazy: Lazy) -> Placeholder:
        placeholder = make_placeholder(lazy, self._programs.device, self)
        self._placeholders.append(weakref.ref(placeholder))
        return placeholder

    def lazy_so_far(self, tensor: torch.Tensor) -> Lazy:
        """Of a tensor that is in the graph already."""
        lazy = tensor._lazy if type(tensor) is Placeholder else self._inputs.get(id(tensor))
        if lazy is None or lazy.graph is not self.graph:
            raise UnsupportedError
        return lazy

    def reads_any(self, tensors: list[torch.Tensor]) -> bool:
        return not self._inputs.keys().isdisjoint(map(id, tensors))

    def mark(self) -> Mark:
        return Mark(self.graph.size(), len(self._input_slots), len(self._numbers), len(self._placeholders))

    def placeholders_since(self, mark: Mark) -> list[Placeholder]:
        return [it for reference in self._placeholders[mark.placeholders :] if (it := reference()) is not None]

    def span_since(self, mark: Mark, weights: list[torch.Tensor]) -> Span:
        """Its inputs must all be among `weights`, and be read from their start."""
        places = {id(weight): place for place, weight in enumerate(weights)}
        inputs = [places.get(id(tensor), -1) for tensor in self._input_tensors[mark.inputs :]]
        require(-1 not in inputs and max(self._input_offsets_bytes, default=-1) < mark.inputs)
        return Span(range(mark.values, self.graph.size()), inputs, self._numbers[mark.numbers :])

    def repeat(
        self, span: Span, old_sources: list[int], new_sources: list[int], block: _core.Snapshot, slots: list[int]
    ) -> int:
        """Adds the nodes again, on other operands and another block's weights. Returns how much further on they are."""
        shift = self.graph.size() - span.values.start
        self.graph.repeat(span.values.start, span.values.stop, old_sources, new_sources)
        self._numbers += span.numbers
        self._input_slots += map(slots.__getitem__, span.inputs)
        self._input_tensors += map(block.tensors.__getitem__, span.inputs)
        self._input_addresses += map(block.addresses.__getitem__, span.inputs)
        return shift

    def _pending(self) -> list[Placeholder]:
        return [it for reference in self._placeholders if (it := reference()) is not None and "_lazy" in vars(it)]

    def run(self) -> None:
        """Computes every placeholder that Python still holds, and makes it real."""
        self.is_open = False
        try:
            self._make_real(self._pending())
            if self.rebindings.pending:
                self._recorder.forbid_replay("it replaces a weight's data")
                self.rebindings.carry_out()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """After a failure: each placeholder that is left will compute only what it needs, if it is ever used."""
        self.is_open = False
        for placeholder in self._pending():
            placeholder.__class__ = Proxy
        if any(type(reference()) is Proxy for reference in self._placeholders):
            self._recorder.forbid_replay("it passes its tensors to code that capture cannot follow")
            self._recorder.has_proxies = True

    def demand(self, placeholder: Placeholder) -> None:
        """For code that capture does not see, on any thread."""
        with self._lock, torch._C.DisableTorchFunction():
            if (lazy := vars(placeholder).get("_lazy")) is not None and self.needs_gradient(lazy):
                # That code has already taken the placeholder for a tensor with no history.
                self._recorder.reason_for_plain = (
                    "it hands a tensor that needs a gradient to code that capture cannot see"
                )
            self._recorder.forbid_replay("it runs code that capture cannot see, such as TorchScript")
            if self.is_open:
                self.run()
            elif (lazy := vars(placeholder).get("_lazy")) is not None:
                root = lazy.root or lazy
                self._make_real([it for it in self._pending() if (it._lazy.root or it._lazy) is root])

    def _make_real(self, placeholders: list[Placeholder]) -> None:
        holders = {id(it._lazy): it for it in placeholders}
        roots = {
            id(root): root
            for it in placeholders
            if (root := it._lazy.root or it._lazy).real is None and not isinstance(root.note, Recipe)
        }
        # A model may enter inference mode part-way, but the tensors that it made before are ordinary ones.
        with torch.inference_mode(self._recorder.began_in_inference_mode), torch.no_grad():
            if roots:
                self._compute(list(roots.values()), holders)
            # In the order of their making, so that a recipe's arguments are real before it.
            for placeholder in placeholders:
                if (lazy := vars(placeholder).get("_lazy")) is not None and (root := lazy.root or lazy).real is None:
                    self._follow_recipe(root, holders.get(id(root)))
                if "_lazy" in vars(placeholder):
                    self._make_view(placeholder)

    def _compute(self, roots: list[Lazy], holders: dict[int, Placeholder]) -> None:
        graph = self.graph.with_outputs([(root.value, root.strides) for root in roots])
        specs = [(root.shape, root.strides, root.dtype) for root in roots]
        step: NativeStep | TrainingStep
        given: tuple[Any, ...] = (self._input_slots, [], self._numbers, self._weight_bytes, self._input_offsets_bytes)
        if any(map(self.needs_gradient, roots)):
            step = TrainingStep(self._programs.get_for_training(graph, specs, self._wish()), *given)
            started = step.start([tensor.data_ptr() for tensor in self._input_tensors])
            outputs = started.outputs_of(self._input_tensors)
            self._recorder.readers.add(started)
        else:
            reads_float16 = any(lazy.dtype == torch.float16 for lazy in self._inputs.values())
            program = self._programs.get(graph, specs, reads_float16, self._recorder.may_need_gradients)
            step = NativeStep(program, *given)
            outputs = step.program.run(self._input_addresses, self._numbers, self._weight_bytes)
        for root, output in zip(roots, outputs, strict=True):
            holder = holders.get(id(root))
            root.real = output if holder is None else become_real(holder, output)
            step.writes.append(self._recorder.add(root.real))
        self._recorder.steps.append(step)

    def _wish(self) -> Wish:
        limit_bytes = leases.largest_bytes(self._programs.policy.tenancy, self._programs.device, self._input_addresses)
        source_bytes = sum(tensor.nbytes for tensor in self._sources.values())
        return Wish(tuple(self._sources), source_bytes, self._recorder.saves_memory, limit_bytes)

    def _follow_recipe(self, root: Lazy, holder: Placeholder | None) -> None:
        assert isinstance(root.note, Recipe)
        function, args = root.note.function, [*map(real_tensor, root.note.args)]
        output = function(*args)
        root.real = output if holder is None else become_real(holder, output)
        if not functions.only_moves_memory(function, [output]):
            self._recorder.note_fallback(functions.name_of(function), f"the engine cannot hold its {output.dtype}")
        self._recorder.add_torch_step(function, args, {}, [root.real])

    def _make_view(self, placeholder: Placeholder) -> None:
        lazy = placeholder._lazy
        base = (lazy.root or lazy).real
        assert base is not None
        step = ViewStep(
            [self._recorder.slot_of(base)], [], lazy.shape, lazy.strides, lazy.offset, self.needs_gradient(lazy)
        )
        step.writes.append(self._recorder.add(become_real(placeholder, step.view_of(base))))
        self._recorder.steps.append(step)
