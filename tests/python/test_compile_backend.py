"""`torch.compile(backend="headrace")`."""

import copy
import pathlib
import re
from importlib import metadata

import pytest
import torch
from torch import nn

import headrace
import tiny_models
from changes import checkpoint, small_pipeline
from headrace import compile_backend
from headrace.attachment import attachment_of
from headrace.reporting import Report
from helpers import assert_close, assert_native

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def backend(monkeypatch):
    """The name if the package is installed. From a bare checkout, what the name will stand for."""
    monkeypatch.setattr(compile_backend, "REPORT", Report())
    group = "torch_dynamo_backends"
    project = (pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text()
    declared = metadata.EntryPoint("headrace", re.search(rf'{group}]\nheadrace = "(.+)"', project)[1], group)
    yield "headrace" if metadata.entry_points(group=group, name="headrace") else declared.load()
    torch.compiler.reset()


def test_unet_is_one_native_plan_that_follows_its_weights(device, backend):
    plain = small_pipeline(device).unet
    model = torch.compile(copy.deepcopy(plain), backend=backend, fullgraph=True)
    for seed in range(3):
        weights, inputs = checkpoint(plain, seed), tiny_models.unet_inputs(plain, 8, 8)
        plain.load_state_dict(weights), model._orig_mod.load_state_dict(weights)
        assert_close(tiny_models.denoise(model, *inputs), tiny_models.denoise(plain, *inputs))
    assert_native(model)
    report = headrace.report(model)
    assert (report.calls, report.captures, report.plans) == (3, 1, 1)
    assert report.graph_launches == (2 if device == "cuda" else 0)


def test_symbolic_sizes_graph_breaks_and_fallbacks(device, backend):
    def function(x):
        y = (x.reshape(x.shape[0] * 2, -1) * x.shape[0]).sin()
        return (y if y.sum() > 0 else -y).sort().values + 1

    compiled = torch.compile(function, backend=backend, dynamic=True)
    with pytest.warns(headrace.HeadraceWarning, match="sort"):
        results = [(compiled(x := torch.randn(rows, 8, device=device)), function(x)) for rows in (3, 5, 3, 7)]
    assert_close(*zip(*results, strict=True))
    report = headrace.report(compiled)
    assert (report.calls, report.plain_calls, report.fallback_ops) == (8, 0, {"sort": 4})


def test_autocast_inside_the_graph(device, backend):
    def function(x):
        with torch.autocast(device, torch.bfloat16):
            return x @ x

    x, compiled = torch.eye(8, device=device) * 3, torch.compile(function, backend=backend)
    assert all(compiled(x).dtype == torch.bfloat16 and compiled(x)[0, 0] == 9 for _ in range(2))
    assert_native(compiled)


def test_call_that_needs_gradients(device, backend):
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device), torch.randn(4, 8, device=device)
    model = torch.compile(copy.deepcopy(plain), backend=backend)
    with torch.enable_grad():
        model(x).sum().backward(), plain(x).sum().backward()
    assert_close(model._orig_mod[0].weight.grad, plain[0].weight.grad)
    assert headrace.report(model).backward_passes > 0


@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"options": {"max_autotune": True}}], ids=str)
def test_inductors_settings_are_ignored(backend, settings):
    model, x = nn.Linear(4, 4), torch.randn(4)
    compiled = torch.compile(model, backend=backend, **settings)
    assert_close(compiled(x), model(x))
    assert_native(compiled)


def test_accelerate_leaves_a_compiled_model_alone_and_says_so():
    model, other, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(4)
    compiled = torch.compile(model, backend="eager")
    with pytest.warns(headrace.HeadraceWarning, match="left to torch.compile"):
        headrace.accelerate([compiled, other])
    assert attachment_of(compiled) is None
    other(compiled(x))
    assert_native(other)
