"""A block of a diffusion model, run on one device without PyTorch."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import _core
from headrace._core import NO_VALUE, DType

_CHANNELS, _HEADS = 128, 2
_TIMED_RUNS = 3
DTYPES = {"float32": DType.FLOAT32, "float16": DType.FLOAT16}


def _block(side: int, dtype: str) -> tuple[_core.Graph, list[NDArray[Any]]]:
    """A norm, an activation, a convolution, attention and a product. The values are exact in either type."""
    graph, arrays, random = _core.Graph(), list[NDArray[Any]](), np.random.default_rng(0)

    def given(*shape: int, scale: float = 1) -> int:
        array = (scale * random.standard_normal(shape)).astype("float16").astype(dtype)
        arrays.append(array)
        strides = [stride // array.itemsize for stride in array.strides]
        return graph.input(DTYPES[dtype], shape, strides, array.ctypes.data, True)

    x = graph.group_norm(given(2, _CHANNELS, side, side), given(_CHANNELS), given(_CHANNELS), 32, 1e-5)
    x = graph.apply(_core.Opcode.SILU, [x], DTYPES[dtype])
    weight, ones = given(_CHANNELS, _CHANNELS, 3, 3, scale=0.03), (1, 1)
    x = graph.conv2d(x, weight, NO_VALUE, ones, ones, ones, ones, 1, False)
    x = graph.permute(graph.reshape(x, (2, _HEADS, _CHANNELS // _HEADS, side * side)), (0, 1, 3, 2))
    x = graph.attention(x, x, x, NO_VALUE, 0.125, False)
    x = graph.reshape(graph.permute(x, (0, 2, 1, 3)), (2 * side * side, _CHANNELS))
    x = graph.linear(x, given(_CHANNELS, _CHANNELS, scale=0.1), given(_CHANNELS), False)
    return graph.with_outputs([(x, (_CHANNELS, 1))]), arrays


def run(name: str, side: int, dtype: str) -> tuple[NDArray[Any], float]:
    """The result, and the seconds that a warm run takes, with its result's way back to the host."""
    graph, arrays = _block(side, dtype)
    device, result = _core.open_device(name), np.empty((2 * side * side, _CHANNELS), dtype)
    executable = _core.Executable(device, graph if name == "cpu" else _core.Mirror.for_device(graph))
    inputs, outputs = [array.ctypes.data for array in arrays], [result.ctypes.data]
    call: Callable[[], None] = partial(executable.run, inputs, outputs, [], 0)
    if name != "cpu":
        mirror = _core.Mirror(_core.make_budget(device, None).add_tenant())
        mirror.watch(inputs, [array.nbytes for array in arrays])
        places = mirror.bring(graph, inputs)

        def call() -> None:
            executable.run(*places, [], 0)
            mirror.fetch(outputs)

    seconds = []
    for _ in range(2 + _TIMED_RUNS):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds[-_TIMED_RUNS:])
