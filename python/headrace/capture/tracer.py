"""Runs a model's Python on placeholders, sending each torch function to the engine or leaving it to PyTorch."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from headrace import _core
from headrace.capture import functions
from headrace.capture.lazy import Lazy, UnsupportedError, engine_dtype, require
from headrace.capture.placeholder import Placeholder, Proxy, real_tensor, without_proxies
from headrace.capture.recorder import Recorder
from headrace.capture.region import Region
from headrace.capture.rules import RULES
from headrace.capture.templates import tensors_in
from headrace.programs import Programs

# A rule's signature is the torch function's, so a TypeError is a form of the call that the rule does not know.
_DECLINED = (UnsupportedError, _core.ShapeError, TypeError)


class CannotTraceError(Exception):
    """Capture would change what the model does, so it has to run plain. The message says why."""


class _ThreadState(threading.local):
    tracing = False


_thread = _ThreadState()


def is_tracing() -> bool:
    return _thread.tracing


class Tracer(TorchFunctionMode):
    def __init__(self, programs: Programs, recorder: Recorder, weight_bytes: int) -> None:
        super().__init__()
        self.device = programs.device
        self._recorder = recorder
        self._lock = threading.RLock()
        self._new_region = functools.partial(Region, programs, recorder, weight_bytes, self._lock)
        self._region = self._new_region()
        self.graph = self._region.graph
        self._must_flush = False
        self._failure: BaseException | None = None

    def trace(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _thread.tracing = True
        try:
            with self:
                result = function(*args, **kwargs)
            with self._lock:
                self._flush()
        except BaseException as error:
            with self._lock:
                self._region.abandon()
            if type(error) is RuntimeError and any(text in str(error) for text in functions.PLACEHOLDER_ERRORS):
                raise CannotTraceError("it hands tensors to compiled code that capture cannot see") from error
            raise
        finally:
            _thread.tracing = False
            self._failure = None
        return without_proxies(result) if self._recorder.has_proxies else result

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in functions.METADATA:
            return func(*args, **kwargs)
        if rule := RULES.get(func):
            with self._lock:
                if not self._region.is_open:
                    self._open_region()
                try:
                    result = rule(self, *args, **kwargs)
                except _DECLINED:
                    pass
                else:
                    self._recorder.native_ops += 1
                    result = self._placeholders_for(result)
                    if self._must_flush:
                        self._flush()
                    return result
        return self._call_pytorch(func, args, kwargs)

    def lazy(self, tensor: object) -> Lazy:
        """A rule's tensor argument."""
        if type(tensor) is Placeholder:
            require(tensor._lazy.graph is self.graph)
            return tensor._lazy
        if not isinstance(tensor, torch.Tensor):
            raise UnsupportedError
        real = real_tensor(tensor) if type(tensor) is Proxy else tensor
        lazy = self._region.input(real)
        self._must_flush = self._must_flush or self._recorder.may_change_unseen(real)
        return lazy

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

    def _placeholders_for(self, result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(self._placeholders_for, result))
        return self._region.placeholder(result) if type(result) is Lazy else result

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
                self._region.run()
        except BaseException as failure:
            self._failure = failure
            raise

    def _call_pytorch(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if reason := functions.CHANGED_BY_CAPTURE.get(func):
            raise CannotTraceError(reason)
        operands = list(tensors_in((args, kwargs)))
        on_device = any(operand.device == self.device for operand in operands)
        if on_device:
            with self._lock:
                self._flush()
            if self._recorder.has_proxies:
                args, kwargs = without_proxies((args, kwargs))
        with self._recorder.watching_generators():
            result = func(*args, **kwargs)
        results = list(tensors_in(result))
        if not operands and not results:
            return result
        name = functions.name_of(func)
        writes = functions.writes_in_place(func, kwargs)
        if writes:
            self._recorder.forbid_replay(f"{name} writes to a tensor in PyTorch")
        elif not results or not functions.holds_only_tensors(result):
            self._recorder.forbid_replay(f"it reads a tensor's value with {name}")
            if func in functions.EXPOSE_MEMORY:
                self._recorder.exposed_addresses.append(args[0].data_ptr())
        # Work on another device, such as a time step kept on the CPU, is none that the engine could have done.
        if (writes or results) and (on_device or (not operands and results[0].device == self.device)):
            self._recorder.fallback_ops[name] += 1
        self._recorder.add_torch_step(func, args, kwargs, results)
        return result
