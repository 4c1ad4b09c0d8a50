"""What a result must pass before its time counts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import headrace
from headrace import Error
from headrace.bench.workloads import Inputs, Workload
from headrace.capture.fingerprint import allows_tf32
from headrace.measure import relative_error

FLOAT32_LIMIT = 1e-4
LOW_PRECISION_FACTOR = 1.5


@contextmanager
def tf32_off() -> Iterator[None]:
    """Leaves alone a flag that is off: to torch.compile, setting it is a change, for which it compiles again."""
    libraries: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.cudnn
    allowing = [library for library in libraries if library.allow_tf32]
    try:
        for library in allowing:
            library.allow_tf32 = False
        yield
    finally:
        for library in allowing:
            library.allow_tf32 = True


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """In place, which loses no bit, since a large model leaves no room for a float32 copy."""
    tensors = [(it, it.dtype) for it in (*model.parameters(), *model.buffers()) if it.is_floating_point()]
    try:
        for tensor, _ in tensors:
            tensor.data = tensor.data.float()
        yield
    finally:
        for tensor, dtype in tensors:
            tensor.data = tensor.data.to(dtype)


class Reference:
    """A call's true float32 result, and how far from it the fidelity rule lets another be."""

    def __init__(self, workload: Workload, plain_model: nn.Module, inputs: Inputs) -> None:
        is_float32 = workload.dtype == torch.float32
        with tf32_off(), _in_float32(plain_model):
            self._exact = workload.call(plain_model, {name: value.float() for name, value in inputs.items()})
        on_gpu = self._exact.is_cuda
        if is_float32 and not (on_gpu and (allows_tf32("conv") or allows_tf32("matmul"))):
            self.limit = FLOAT32_LIMIT
        else:
            plain_error = relative_error(workload.call(plain_model, inputs), self._exact)
            self.limit = max(LOW_PRECISION_FACTOR * plain_error, FLOAT32_LIMIT if is_float32 else 0)

    def check(self, side: str, result: Tensor, leeway: float = 1) -> float:
        """Returns the result's error, or raises if that breaks the rule."""
        error = relative_error(result, self._exact)
        if not error <= leeway * self.limit < float("inf"):  # Written so that NaN fails.
            raise Error(f"{side} is {error:.2e} from float32, and the fidelity rule allows {self.limit:.2e}")
        return error


def require_native(model: nn.Module) -> None:
    """A fallback gives the right numbers too, so check who computed them."""
    report = headrace.report(model)
    if report.plain_calls or not report.native_ops:
        raise Error(f"{type(model).__name__} ran plain, not through Headrace")
    if report.fallback_ops:
        raise Error(f"{type(model).__name__} fell back to PyTorch for {dict(report.fallback_ops)}")
