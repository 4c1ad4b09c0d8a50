"""Runs a model's Python on placeholders, sending each torch function to the engine or leaving it to PyTorch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from headrace import _core, waiting
from headrace.capture import autograd, functions, rebinding
from headrace.capture.blocks import Blocks
from headrace.capture.lazy import Lazy, Note, UnsupportedError, engine_dtype, require
from headrace.capture.placeholder import Placeholder, Proxy, real_tensor, without_proxies
from headrace.capture.recorder import Recorder
from headrace.capture.region import Region
from headrace.capture.rules import RULES, SECOND_RULES
from headrace.capture.streams import Streams
from headrace.capture.strides import Dims
from headrace.capture.tape import DropoutStep
from headrace.capture.templates import tensors_in
from headrace.programs import Programs

# A rule's signature is the torch function's, so a TypeError is a form of the call that the rule does not know.
_DECLINED = (UnsupportedError, _core.ShapeError, TypeError)
_TABLES = (RULES, SECOND_RULES)


class CannotTraceError(Exception):
    """Capture would change what the model does, so it has to run plain. The message says why."""


class _ThreadState(threading.local):
    recorder: Recorder | None = None


_thread = _ThreadState()


def is_tracing() -> bool:
    return _thread.recorder is not None


def reason_to_stand_aside() -> str | None:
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


def forbid_replay(reason: str) -> None:
    """For a host that knows that the call being traced on this thread depends on more than the fingerprint sees."""
    if _thread.recorder is not None:
        _thread.recorder.forbid_replay(reason)


def _why_no_rule_ran(func: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> str:
    if not any(func in table for table in _TABLES):
        return "the engine has no rule for it"
    traits = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        traits.append("with gradients")
    return f"the engine's rule does not cover these arguments ({', '.join(traits)})"


def _leave_modes_above(depth: int) -> None:
    while torch._C._len_torch_function_stack() > depth:
        torch._C._pop_torch_function_stack()


class Tracer(TorchFunctionMode):
    def __init__(self, model: torch.nn.Module, programs: Programs, recorder: Recorder, weight_bytes: int) -> None:
        super().__init__()
        self.device = programs.device
        self._recorder = recorder
        self._lock = threading.RLock()
        self._new_region = functools.partial(Region, programs, recorder, weight_bytes, self._lock)
        self._region = self._new_region()
        self.graph = self._region.graph
        self._streams = Streams(self.device) if self.device.type == "cuda" else None
        self._must_flush = False
        self._failure: BaseException | None = None
        self._blocks = Blocks(model, recorder, Tracer.trace.__code__)

    def trace(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Ctrl-C can strike between any two statements, so whatever the first clause does, the second can undo.
        depth = torch._C._len_torch_function_stack()
        if self._recorder.may_need_gradients and not autograd.sees_custom_functions():
            raise CannotTraceError(f"capture cannot follow the gradients of PyTorch {torch.__version__}")
        try:
            _thread.recorder = self._recorder
            torch._C._push_on_torch_function_stack(self)
            with autograd.watching() if self._recorder.trains else self._blocks.intercepted(self._hold_region):
                result = function(*args, **kwargs)
            _leave_modes_above(depth)
            with self._lock:
                self._flush()
            _thread.recorder = None
        except BaseException as error:
            _thread.recorder = self._failure = None
            _leave_modes_above(depth)
            with self._lock, contextlib.suppress(_core.Error):
                self._region.abandon()
                self._region.rebindings.carry_out()
            if type(error) is RuntimeError and any(text in str(error) for text in functions.PLACEHOLDER_ERRORS):
                raise CannotTraceError("it hands tensors to compiled code that capture cannot see") from error
            if not (self._recorder.reason_for_plain and isinstance(error, Exception)):
                raise
        if self._recorder.reason_for_plain:
            raise CannotTraceError(self._recorder.reason_for_plain)
        return without_proxies(result) if self._recorder.has_proxies else result

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        rebindings = self._region.rebindings
        seen_args, seen_kwargs = rebindings.substitute(func, args, kwargs) if rebindings.pending else (args, kwargs)
        if func in functions.METADATA:
            return func(*seen_args, **seen_kwargs)
        if func in autograd.QUERIES:
            tensor = seen_args[0]
            is_placeholder = type(tensor) is Placeholder and tensor._region.needs_gradient(tensor._lazy)
            if func == autograd.REQUIRES_GRAD:
                return is_placeholder or tensor.requires_grad
            # Whoever asks for a history may hang hooks on it, which a replay would miss.
            if not is_placeholder and (tensor.is_leaf or not self._recorder.trains):
                return func(tensor)
        if self._blocks.is_recording:
            self._blocks.check_callers()
        try:
            if self._streams is not None and self._streams.is_elsewhere():
                self._recorder.forbid_replay("it uses a second CUDA stream")
                with self._lock:
                    self._flush()
                self._streams.meet_current()
                return self._call_pytorch(func, args, kwargs, "it was called on a second CUDA stream")
            for table in _TABLES:
                if rule := table.get(func):
                    with self._lock:
                        if not self._region.is_open:
                            self._open_region()
                        try:
                            result = rule(self, *seen_args, **seen_kwargs)
                            if self._region.tracker:
                                self.require_gradient_rules()
                        except _DECLINED:
                            continue
                        self._recorder.native_ops += 1
                        result = self._placeholders_for(result)
                        if self._must_flush:
                            self._flush()
                        return result
            if func in rebinding.FUNCTIONS and self._region.is_open:
                with contextlib.suppress(UnsupportedError):
                    return self._region.rebindings.call(func, *args)
            return self._call_pytorch(func, args, kwargs)
        except BaseException:
            # Hosts have bare `except` clauses, which would otherwise leave a tape that lacks what was interrupted.
            self._recorder.forbid_replay("it catches an error and carries on")
            raise

    def lazy(self, tensor: object) -> Lazy:
        """A rule's tensor argument."""
        if type(tensor) is Placeholder:
            require(tensor._lazy.graph is self.graph)
            if self._region.tracker and not torch.is_grad_enabled() and self._region.needs_gradient(tensor._lazy):
                return tensor._lazy.detach()
            return tensor._lazy
        if not isinstance(tensor, torch.Tensor):
            raise UnsupportedError
        if id(tensor) in self._region.rebindings.pending:
            return self.lazy(self._region.rebindings.current(tensor))
        real = real_tensor(tensor) if type(tensor) is Proxy else tensor
        lazy = self._region.input(real)
        self._must_flush = self._must_flush or self._recorder.may_change_unseen(real)
        return lazy

    def needs_gradient(self, tensor: object) -> bool:
        """Of a tensor or a Lazy, for the function at hand."""
        if type(tensor) is Lazy:
            return self._region.needs_gradient(tensor)
        if not isinstance(tensor, torch.Tensor) or not torch.is_grad_enabled():
            return False
        return tensor._region.needs_gradient(tensor._lazy) if type(tensor) is Placeholder else tensor.requires_grad

    def require_gradient_rules(self) -> None:
        """Declines the call if the engine cannot differentiate what it has added to the graph so far."""
        require(self._region.tracker is None or self._region.tracker.has_rules_for_new_nodes(self.graph))

    def note_unseen_function(self, name: str) -> None:
        if self._recorder.may_need_gradients or self._recorder.has_gradients:
            self._recorder.reason_for_plain = f"it calls {name}.apply under another name, which capture cannot see"

    def note_checkpoint(self) -> None:
        self._recorder.saves_memory = True

    def kept_by_dropout(self, x: Lazy, probability: float) -> Lazy:
        require(self._recorder.trains and x.is_dense_in(x.order()))
        step = DropoutStep([], [], (x.shape, x.strides, x.dtype), self.device, probability)
        return self._region.input(self._recorder.draw(step))

    def optional(self, tensor: object, dtype: torch.dtype | None = None) -> int:
        """The value of an argument that may be None, cast if a dtype is given."""
        if tensor is None:
            return _core.NO_VALUE
        lazy = self.lazy(tensor)
        return lazy.value_as(dtype or lazy.dtype)

    def number(self, number: object, dtype: torch.dtype) -> int:
        """A Python number as a rank-0 value."""
        if not isinstance(number, int | float) or (isinstance(number, int) and not -(2**63) <= number < 2**63):
            raise UnsupportedError
        if dtype == torch.bool:
            number = bool(number)
        if dtype.is_floating_point:
            wide = _core.DType.FLOAT64 if dtype == torch.float64 else _core.DType.FLOAT32
            return self.graph.cast(self._region.number(float(number), wide), engine_dtype(dtype))
        require(abs(number) < 2**63 and number == int(number))
        return self.graph.cast(self._region.number(int(number), _core.DType.INT64), engine_dtype(dtype))

    def computed(self, value: int, order: Sequence[int] | None = None) -> Lazy:
        return Lazy.computed(self.graph, value, order)

    def inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Traces a function of tensors as a part of one rule. If it fails, PyTorch says why in its own words."""
        native_ops = self._recorder.native_ops
        try:
            with self:
                return function(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            raise UnsupportedError from None
        finally:
            self._recorder.native_ops = native_ops

    def note_on(self, tensor: object) -> Note:
        return tensor._lazy.note if type(tensor) is Placeholder and tensor._region is self._region else None

    def frozen(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's values as they are now, whatever is written to it later."""
        lazy = self.lazy(tensor)
        return self._region.placeholder(self.computed(lazy.value, lazy.order()))

    def memory_of(self, base: torch.Tensor, offset_bytes: int, shape: Dims, strides: Dims, dtype: torch.dtype) -> int:
        return self._region.memory_of(base, offset_bytes, shape, strides, dtype)

    def _placeholders_for(self, result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(self._placeholders_for, result))
        return self._region.placeholder(result) if type(result) is Lazy else result

    @contextlib.contextmanager
    def _hold_region(self) -> Iterator[Region]:
        """For adding nodes other than by a rule. Raises UnsupportedError unless a function would come straight here."""
        require(torch._C._is_torch_function_mode_enabled() and torch.overrides._get_current_function_mode() is self)
        with self._lock, torch._C.DisableTorchFunction():
            require(self._region.is_open and not (self._streams and self._streams.is_elsewhere()))
            yield self._region

    def _open_region(self) -> None:
        self._region = self._new_region()
        self.graph = self._region.graph

    def _flush(self) -> None:
        """Runs the pending graph. A failure is raised again at every later flush, as models may swallow it."""
        if self._failure is not None:
            raise self._failure
        self._must_flush = False
        try:
            if self._region.is_open:
                with self._streams.at_home() if self._streams else contextlib.nullcontext():
                    self._region.run()
        except BaseException as failure:
            self._failure = failure
            raise

    def _call_pytorch(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], reason: str | None = None
    ) -> Any:
        if reason_for_plain := functions.CHANGED_BY_CAPTURE.get(func):
            raise CannotTraceError(reason_for_plain)
        if self._recorder.has_gradients and func in autograd.DIFFERENTIATE:
            raise CannotTraceError("it computes gradients inside its forward pass")
        operands = list(tensors_in((args, kwargs)))
        on_device = any(operand.device == self.device for operand in operands)
        if on_device:
            with self._lock:
                self._flush()
            if self._recorder.has_proxies:
                args, kwargs = without_proxies((args, kwargs))
        if writes := functions.writes_in_place(func, kwargs):
            self._recorder.readers.before_write(tensors_in((args[:1], kwargs)))
        with self._recorder.watching_generators():
            result = func(*args, **kwargs)
        results = list(tensors_in(result))
        if not operands and not results:
            return result
        waiting.note(results, operands)
        name = functions.name_of(func)
        if writes:
            self._recorder.forbid_replay(f"{name} writes to a tensor in PyTorch")
        elif not results or not functions.holds_only_tensors(result):
            self._recorder.forbid_replay(f"it reads a tensor's value with {name}")
            if func in functions.EXPOSE_MEMORY:
                self._recorder.exposed_addresses.append(args[0].data_ptr())
        # Work on another device, such as a time step kept on the CPU, is none that the engine could have done.
        is_here = on_device or (not operands and results[0].device == self.device)
        if (writes or results) and is_here and not functions.only_moves_memory(func, [*operands, *results]):
            self._recorder.note_fallback(name, reason or _why_no_rule_ran(func, [*operands, *results]))
        self._recorder.add_torch_step(func, args, kwargs, results)
        return result
