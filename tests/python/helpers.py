"""Checks that the tests of the engine share."""

import contextlib
import copy
import os
import sys

import pytest
import torch
from torch.utils._pytree import tree_map

import headrace
from headrace.measure import relative_error

FLOAT32_TOLERANCE = 1e-4
"""The fidelity rule's bound in float32. In 16 bits, the error may be LOW_PRECISION_FACTOR times plain's."""
LOW_PRECISION_FACTOR = 1.5


class Lambda(torch.nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def twins(model, **settings):
    """A plain copy of the model, and the model accelerated."""
    return copy.deepcopy(model), headrace.accelerate(model, **settings)


def assert_close(result, expected):
    error = relative_error(result, expected)
    assert error <= FLOAT32_TOLERANCE


def assert_native(target):
    report = headrace.report(target)
    assert report.fallback_ops == {}, report
    assert report.plain_calls == 0
    assert report.native_ops > 0


def cast(value, dtype):
    return tree_map(lambda it: it.to(dtype) if torch.is_tensor(it) and it.is_floating_point() else it, value)


def assert_faithful(model, call, inputs, dtype, **settings):
    """Holds `call(model, *inputs)` to the fidelity rule in a dtype, natively, and with the same bits on every call."""
    model, inputs = model.to(dtype), cast(inputs, dtype)
    truth = call(copy.deepcopy(model).float(), *cast(inputs, torch.float32))
    plain = call(model, *inputs)
    headrace.accelerate(model, **settings)
    first, *later = [call(model, *inputs) for _ in range(3)]
    bound = FLOAT32_TOLERANCE if dtype == torch.float32 else LOW_PRECISION_FACTOR * relative_error(plain, truth)
    assert relative_error(first, truth) <= bound
    assert [relative_error(result, first) for result in later] == [0, 0]
    assert_native(model)


@contextlib.contextmanager
def ctrl_c_at(moment):
    """Python delivers signals as a function begins and as a built-in one returns. Yields the list of such moments."""
    seen = []

    def watch(frame, event, _argument):
        # PyTorch's own context managers are no safer plain than accelerated.
        if event in ("call", "c_return") and f"{os.sep}headrace{os.sep}" in frame.f_code.co_filename:
            seen.append(event)
            if len(seen) == moment:
                raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield seen
    finally:
        sys.setprofile(None)


def open_vulkan():
    """Skips the test where there is no device, unless one is required."""
    try:
        return headrace._core.open_device("vulkan")
    except headrace.DeviceError as error:
        (pytest.fail if os.environ.get("HEADRACE_REQUIRE_VULKAN") == "1" else pytest.skip)(str(error))
