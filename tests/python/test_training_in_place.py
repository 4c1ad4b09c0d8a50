"""Models that write in place train also when their forward pass has to be run again."""

import pytest
import torch
from torch import nn

import headrace
from headrace.bench.training.gradients import gradients_of, worst_gradient
from helpers import Lambda, twins

pytestmark = [pytest.mark.usefixtures("training"), pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")]


def batch_norms():
    layers = [(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU()) for _ in range(4)]
    return nn.Sequential(*(layer for three in layers for layer in three))


def overwrite_what_was_read(self, x):
    hidden = self.first(x).cummax(0).values[..., 1:]
    hidden += self.second((hidden * 2).tanh()).cummax(0).values
    return hidden


def overwriting():
    return Lambda(overwrite_what_was_read, first=nn.Conv2d(8, 8, 1), second=nn.Conv2d(8, 8, 1))


def twice(model, x):
    result = model(x)
    result.sin().sum().backward(retain_graph=True)
    result.square().sum().backward()
    return gradients_of(model)


@pytest.mark.parametrize("make", [batch_norms, overwriting])
def test_second_backward_pass(device, make):
    plain, model = twins(make().to(device))
    x = torch.randn(2, 8, 16, 16, device=device)
    assert worst_gradient(twice(model, x), twice(plain, x))[0] <= 1
    assert headrace.report(model).backward_passes >= 4


def test_batch_norm_under_a_budget():
    plain, model = twins(batch_norms(), memory_budget="1MiB")
    x = torch.randn(2, 8, 32, 32)
    for it in (plain, model):
        it(x).sin().sum().backward()
    assert worst_gradient(gradients_of(model), gradients_of(plain))[0] <= 1
    assert headrace.report(model).backward_passes > 0


def test_batch_of_gradients_is_refused():
    model = headrace.accelerate(nn.Linear(4, 4))
    with pytest.raises(headrace.UsageError, match="vectorize=False"):
        torch.autograd.functional.jacobian(model, torch.ones(4), vectorize=True)
