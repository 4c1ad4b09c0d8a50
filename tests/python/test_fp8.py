"""`precision="fp8"`, and the kernels that a large 16-bit transformer gets on CUDA."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import headrace
import tiny_models
from headrace import _core, api, devices
from headrace.bench import fp8
from headrace.bench.flux import FLUX
from headrace.bench.video import WAN
from headrace.measure import relative_error
from helpers import Lambda, assert_close, assert_faithful, assert_native, twins

pytestmark = pytest.mark.usefixtures("inference")
CUDA = torch.device("cuda")
# Just large enough for fp8: 2,304 or 2,048 tokens of 2,048 channels.
SHORT_WAN = replace(WAN, config=WAN.config | {"num_attention_heads": 16, "ffn_dim": 2048, "num_layers": 2})
SHORT_FLUX = replace(FLUX, config=FLUX.config | {"num_attention_heads": 16, "num_layers": 1, "num_single_layers": 1})
every_model = pytest.mark.parametrize(
    ("workload", "size"), [(SHORT_WAN, (512, 512)), (SHORT_FLUX, (1024, 512))], ids=["wan", "flux"]
)


@pytest.fixture
def hopper():
    if "sm_90a" not in devices.open_device(torch.device("cuda", 0)).description():
        pytest.skip("needs an H100 or H200")


def counted(workload):
    with torch.device("meta"):
        return replace(workload, parameter_count=sum(it.numel() for it in workload.construct().parameters()))


def launches(model, text):
    report = headrace.report(model)
    return sum(count for name, count in report.kernels.items() if text in name) // report.calls


def test_another_precision_is_refused_and_nothing_changes():
    model = torch.nn.Linear(4, 4)
    with pytest.raises(headrace.UsageError, match="no precision 'int4'"):
        headrace.accelerate(model, precision="int4")
    assert not api.runners_of(model)


def test_device_without_fp8_says_so_once_and_keeps_the_precision():
    plain, model = twins(torch.nn.Linear(8, 8), precision="fp8")
    with pytest.warns(headrace.HeadraceWarning, match="keeps its own precision") as caught:
        results = [(model(x), plain(x)) for x in (torch.randn(2, 8), torch.randn(3, 8))]
    assert len(caught) == 1
    for result, expected in results:
        assert_close(result, expected)
    assert "needs an H100" in repr(headrace.report(model))
    assert not headrace.check(model, torch.randn(2, 8)).in_fp8
    assert not headrace.report(headrace.accelerate(model)).notes


@pytest.mark.parametrize("trains", [False, True])
def test_frozen_part_of_a_call_that_trains_keeps_its_precision(trains, monkeypatch):
    def forward(self, x):
        features = self.frozen(x)
        return self.head(features) if features.isfinite().all().item() else None

    marked = []
    monkeypatch.setattr(_core.Device, "has_fp8", lambda _: True)
    monkeypatch.setattr(_core.Graph, "allowing_fp8", lambda graph: marked.append(graph) or graph)
    model = Lambda(forward, frozen=torch.nn.Linear(8, 8).requires_grad_(False), head=torch.nn.Linear(8, 8))
    with torch.set_grad_enabled(trains):
        assert headrace.accelerate(model, precision="fp8")(torch.randn(2, 8)).requires_grad == trains
    assert headrace.report(model).plans >= 2
    assert bool(marked) != trains


def test_vae_keeps_its_precision():
    vae = headrace.accelerate(tiny_models.vae(), precision="fp8")
    vae.decode(torch.randn(1, 4, 4, 4))
    assert_native(vae)
    assert not headrace.report(vae).notes


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@every_model
def test_blocks_are_fused_within_the_fidelity_rule(workload, size):
    workload = replace(counted(workload), dtype=torch.float32)
    model, inputs = workload.build(CUDA), workload.inputs(size, CUDA)
    call = partial(lambda names, it, *values: workload.call(it, dict(zip(names, values, strict=True))), list(inputs))
    assert_faithful(model, call, list(inputs.values()), torch.bfloat16)
    assert launches(model, "rotary") >= 4
    assert launches(model, "linear_scaled") >= 4
    assert not launches(model, "fp8")


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@every_model
def test_the_row_runs_in_fp8_and_measures_its_error(workload, size):
    measured = fp8.fp8_step(counted(workload), size, 1, CUDA)
    assert measured["exact_error"] < measured["headrace_error"] < 0.1
    assert all(target.value(measured) > 0 and target.sides.format_map(measured) for target in fp8.ROWS[0].targets)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_check_states_the_error_and_changes_take_effect(capsys):
    with CUDA:
        plain, model = twins(torch.nn.Linear(2048, 2048, dtype=torch.bfloat16), precision="fp8")
        x = torch.randn(2048, 2048, dtype=torch.bfloat16)
    comparison = headrace.check(model, x)
    assert comparison.in_fp8
    assert 0.02 < comparison.difference < 0.05
    assert "in fp8" in capsys.readouterr().out
    for it in (plain, model):
        it.weight.data.mul_(-3)
    assert relative_error(model(x), plain(x)) < 0.05
    assert torch.equal(model(x), model(x))
    assert relative_error(headrace.accelerate(model)(x), plain(x)) < 0.005
    assert not headrace.check(model, x).in_fp8


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_budget_changes_no_precision():
    workload = counted(SHORT_WAN)
    inputs = workload.inputs((1024, 1024), CUDA)
    whole = headrace.accelerate(workload.build(CUDA), precision="fp8")
    capped = headrace.accelerate(workload.build(CUDA), precision="fp8", memory_budget="220MiB")
    assert relative_error(workload.call(capped, inputs), workload.call(whole, inputs)) < 0.02
    assert headrace.report(capped).split_ops
    assert launches(capped, "attention_fp8") >= launches(whole, "attention_fp8") == 2
