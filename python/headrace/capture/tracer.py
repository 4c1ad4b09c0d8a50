"""Runs a model's Python on placeholders, sending each torch function to the engine or leaving it to PyTorch."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from headrace import _core
from headrace.capture import functions
from headrace.capture.lazy import Lazy, UnsupportedError, engine_dtype, require
from headrace.capture.placeholder import Placeholder, Proxy, make_placeholder, without_proxies
from headrace.capture.recorder import Recorder
from headrace.capture.region import Region
from headrace.capture.rules import RULES
from headrace.capture.templates import tensors_in
from headrace.programs import Programs

# A rule's signature is the torch function's, so a TypeError is a form of the call that the rule does not know.
_DECLINED = (UnsupportedError, _core.ShapeError, TypeError)


class _ThreadState(threading.local):
    tracing = False


_thread = _ThreadState()


def is_tracing() -> bool:
    return _thread.tracing


class Tracer(TorchFunctionMode):
    def __init__(self, programs: Programs, recorder: Recorder, weight_bytes: int) -> None:
        super().__init__()
        self.device = programs.device
        self._programs = programs
        self._recorder = recorder
        self._weight_bytes = weight_bytes
        self._region = Region(programs, recorder)
        self.graph = self._region.graph
        self._exposed_storages: set[int] = set()
        self._must_flush = False
        self._has_proxies = False
        self._failure: BaseException | None = None

    def trace(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _thread.tracing = True
        try:
            with self:
                result = function(*args, **kwargs)
        except Exception:
            # The model may have stored placeholders before it failed, and they must not be left without values.
            if self._failure is None:
                self._flush()
            raise
        finally:
            _thread.tracing = False
        self._flush()
        return without_proxies(result) if self._has_proxies else result

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in functions.METADATA:
            return func(*args, **kwargs)
        if self._has_proxies:
            args, kwargs = without_proxies((args, kwargs))
        if rule := RULES.get(func):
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
        lazy = self._region.input(tensor)
        if self._recorder.obstacle is not None and self._may_change_unseen(tensor):
            self._must_flush = True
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

    def _may_change_unseen(self, tensor: torch.Tensor) -> bool:
        """Memory shared with NumPy can be written at any moment, so reading it cannot be put off."""
        storage = tensor.untyped_storage()
        return storage.data_ptr() in self._exposed_storages or (
            self._recorder.known_slot(tensor) is None and not storage.resizable()
        )

    def _placeholders_for(self, result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(self._placeholders_for, result))
        if type(result) is not Lazy:
            return result
        placeholder = make_placeholder(result, self.device, self)
        self._region.placeholders.append(weakref.ref(placeholder))
        return placeholder

    def _flush(self) -> None:
        """Runs the pending graph. A failure is raised again at every later flush, as models may swallow it."""
        if self._failure is not None:
            raise self._failure
        region = self._region
        self._region = Region(self._programs, self._recorder)
        self.graph = self._region.graph
        self._must_flush = False
        try:
            region.run(self._weight_bytes)
        except BaseException as failure:
            self._failure = failure
            raise
        self._has_proxies = self._has_proxies or any(type(reference()) is Proxy for reference in region.placeholders)

    def flush_for_unseen_code(self) -> None:
        self._recorder.forbid_replay("it runs code that capture cannot see, such as TorchScript")
        with torch._C.DisableTorchFunction():
            self._flush()

    def _call_pytorch(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands = list(tensors_in((args, kwargs)))
        on_device = any(operand.device == self.device for operand in operands)
        if on_device:
            self._flush()
            if self._has_proxies:
                args, kwargs = without_proxies((args, kwargs))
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
                self._exposed_storages.add(args[0].untyped_storage().data_ptr())
        # Work on another device, such as a time step kept on the CPU, is none that the engine could have done.
        if (writes or results) and (on_device or (not operands and results[0].device == self.device)):
            self._recorder.fallback_ops[name] += 1
        self._recorder.add_torch_step(func, args, kwargs, results)
        return result
