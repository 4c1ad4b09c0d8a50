"""Runs an ONNX file on NumPy arrays. Nothing here imports PyTorch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace import _core
from headrace.errors import UsageError


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the file declares it. A size that is left open is None, and so is an open shape."""

    dtype: str
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class ModelStatistics:
    """Totals since the model was loaded."""

    runs: int
    plans: int
    """Built, each for one stretch of the model at one size."""
    kernels: int
    read_backs: int
    """Waits for a value that the rest of a run needed on the host."""
    weight_bytes: int
    arena_bytes: int
    """The most working memory that a run has needed."""
    planning_seconds: float
    launching_seconds: float
    """On the CPU this is the kernels' own time."""
    waiting_seconds: float
    """For a GPU. The rest of a run goes to walking the model's nodes."""


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    operands: str
    seconds: float


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def _infos(rows: list[tuple[bytes, str, list[int] | None]]) -> dict[str, TensorInfo]:
    return {
        _text(name): TensorInfo(dtype, None if shape is None else tuple(size if size >= 0 else None for size in shape))
        for name, dtype, shape in rows
    }


def _numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        raise UsageError(f"The model gives {name}, which NumPy lacks. Install and import ml_dtypes first.") from None


def _whole_number(name: str, value: object, most: int) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= int(value) <= most:
        raise UsageError(f"{name} is {value!r}. Give a whole number from 0 to {most}.")
    return int(value)


def _as_array(name: str, value: ArrayLike, info: TensorInfo | None) -> NDArray[Any]:
    """Python's numbers have no dtype of their own, so they take the input's if that keeps their kind."""
    try:
        array = np.asarray(value)
        if info and not hasattr(value, "dtype"):
            wanted = _numpy_dtype(info.dtype)
            fits = {"b": "b", "i": "biu", "u": "biu"}.get(wanted.kind, "biuf")
            array = np.asarray(value, wanted) if array.size == 0 or array.dtype.kind in fits else array
    except (OverflowError, TypeError, ValueError) as error:
        raise UsageError(f"The input {name!r} cannot be made an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise UsageError(f"The input {name!r} holds {array.dtype}. Give an array of numbers.")
    return array


class Model:
    """An ONNX model, ready to run at any size.

    `threads` applies on the CPU; 0 leaves the choice to OpenMP. `allow_tf32` lets a GPU round the operands of float32
    products. Light ops on at most `host_elements` elements are done on the calling thread instead of by a kernel.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str = "cpu",
        *,
        threads: int = 0,
        allow_tf32: bool = False,
        host_elements: int | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"Model takes the path of an .onnx file, not {type(path).__name__}.")
        threads = _whole_number("threads", threads, 1024)
        host_elements = None if host_elements is None else _whole_number("host_elements", host_elements, 2**40)
        self.device = str(device)
        self._model = _core.Model(os.path.expanduser(path), self.device, threads, bool(allow_tf32), host_elements)
        self.inputs = _infos(self._model.inputs())
        self.outputs = _infos(self._model.outputs())
        self.metadata = {_text(key): _text(value) for key, value in self._model.metadata().items()}

    def run(self, inputs: Mapping[str, ArrayLike], seed: int | None = None) -> dict[str, NDArray[Any]]:
        """Every output, by name and in the file's order. With a seed, random ops give the same numbers each time."""
        seed = None if seed is None else _whole_number("seed", seed, 2**64 - 1)
        results = {
            _text(name): data.view(_numpy_dtype(dtype)).reshape(shape)
            for name, dtype, shape, data in self._model.run(self._given(inputs), seed)
        }
        return {name: results[name] for name in self.outputs}

    def profile(self, inputs: Mapping[str, ArrayLike], repeats: int = 3) -> list[KernelTime]:
        """Runs the model with seed 0, and times each kernel alone as the mean of `repeats` launches."""
        repeats = _whole_number("repeats", repeats, 2**20)
        return [KernelTime(*row) for row in self._model.profile(self._given(inputs), repeats)]

    @property
    def statistics(self) -> ModelStatistics:
        return ModelStatistics(*self._model.statistics())

    @staticmethod
    def supported_ops() -> list[str]:
        return _core.Model.supported_ops()

    def _given(self, inputs: Mapping[str, ArrayLike]) -> list[tuple[bytes, str, tuple[int, ...], NDArray[np.uint8]]]:
        if not isinstance(inputs, Mapping):
            raise UsageError(f"run takes a dict of arrays with the keys {list(self.inputs)}.")
        given = []
        for name, value in inputs.items():
            array = _as_array(name, value, self.inputs.get(name))
            data = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
            given.append((str(name).encode(errors="surrogateescape"), array.dtype.name, array.shape, data))
        return given
