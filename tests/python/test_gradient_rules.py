"""Every lowered function has the gradient that PyTorch gives it in float64."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import headrace
from helpers import Lambda, assert_close, assert_native
from test_rules import CASES as FORWARD_CASES
from test_rules import inputs

pytestmark = pytest.mark.usefixtures("training")


def with_no_grad_in_the_middle(x):
    y = x.sin()
    with torch.no_grad():
        scale, view = (y * x).exp(), y[0]
    return y * scale + view + y.detach() * x + x.data


def convolutions(x):
    weight = x[:, :, :3, :2]
    return [
        F.conv2d(x, weight, x[0, 0, 0, :2], stride, padding, dilation)
        for stride, padding, dilation in ((1, 0, 1), (2, 1, 1), ((3, 2), (4, 3), 1), ((1, 4), 2, 2))
    ]


# Beyond the forward cases: windows of every kind, values at kinks, and what stops a gradient.
CASES = FORWARD_CASES | {
    "convolutions": lambda x, i: convolutions(x),
    "padded_convolution": lambda x, i: F.conv2d(F.pad(x, (0, 1, 0, 1)), x[:, :, :3, :3], stride=2),
    "resizes of clips": lambda x, i: [F.interpolate(x[None], scale_factor=it) for it in (2, (1, 2, 2), (3, 1, 1))],
    "resizes": lambda x, i: [F.interpolate(x, size) for size in ((12, 16), (24, 8), (18, 24), (11, 15), (4, 3))],
    "mean_pools": lambda x, i: (F.avg_pool2d(x, 2), F.avg_pool2d(x, (4, 3))),
    "norm_and_activation": lambda x, i: [f(F.group_norm(x + 3, 2, x[0, :, 0, 0])) for f in (F.silu, F.relu, F.gelu)],
    "row_norms": lambda x, i: (F.layer_norm(x, (8,), x[0, 0, 0], x[0, 0, 1]), F.rms_norm(x, (8,), eps=1e-3)),
    "cross_attention": lambda x, i: (
        F.scaled_dot_product_attention(x, x[:, :, :3], x[:, :, 3:]),
        F.scaled_dot_product_attention(x, x, x, i[:, :, None, None] > 0),
    ),
    "kinks": lambda x, i: [
        f(x - x.detach() + x.detach().round())
        for f in (F.relu, F.leaky_relu, torch.abs, lambda y: y.clamp(-1, 1), lambda y: torch.maximum(y, y.abs()))
    ],
    "zero_norms": lambda x, i: ((x - x.detach()).norm(dim=1), F.hardtanh(x - x.detach() + 1), (x * 0).max(1)[0]),
    "overlapping_slices": lambda x, i: x[:, :3] * x[:, 1:] + x[..., 2:4, :].sum() + x[:, ::3].mean(),
    "norms": lambda x, i: (
        F.layer_norm(x, (6, 8), x[0, 0]),
        F.batch_norm(x, x.data[0, :, 0, 0], x.data[0, :, 0, 1].abs(), x[0, :, 0, 2], x[0, :, 0, 3]),
    ),
    "casts": lambda x, i: ((x * 9).long(), x.double().float(), i.type_as(x)),
    "softmax": lambda x, i: (x.softmax(1), F.softmax(x, -1)),
    "stopped": lambda x, i: with_no_grad_in_the_middle(x),
    "embedding_options": lambda x, i: (F.embedding(i, x[0, 0], 1), F.embedding(i, x[0, 1], scale_grad_by_freq=True)),
}
del CASES["overwritten_after_a_read"]  # PyTorch cannot differentiate it.
# These name their dtypes, and so are other functions in float64.
IN_FLOAT32 = {"promotion", "float64", "bytes", "views_as_other_dtypes"}
# They have a function with no gradient rule, which is left to PyTorch.
PARTLY_PYTORCHS = {
    *("activations", "casts", "reductions", "conv2d", "conv1d", "attention", "resampling", "float64"),
    *("statistics", "frequency_filters", "zero_norms", "embedding_options"),
}
ONLY_VIEWS = {"ranges", "views_as_other_dtypes"}


def gradient_of(function, x, i):
    results = function(x, i)
    results = [results] if torch.is_tensor(results) else results
    wanted = [it.requires_grad for it in results]
    generator = torch.Generator().manual_seed(1)
    weighted = [
        (it * torch.randn(it.shape, generator=generator).to(x.device)).sum() for it in results if it.requires_grad
    ]
    return wanted, torch.autograd.grad(sum(weighted), x)[0] if weighted else None


@pytest.mark.parametrize("name", CASES)
def test_gradient(device, name):
    model = headrace.accelerate(Lambda(lambda _, x, i: CASES[name](x, i)))
    for _ in range(2):
        x, i = inputs(device)
        exact = x.clone() if name in IN_FLOAT32 else x.double()
        wanted, expected = gradient_of(CASES[name], exact.requires_grad_(), i)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", headrace.HeadraceWarning)
            result = gradient_of(model, x.requires_grad_(), i)
        assert result[0] == wanted
        if expected is not None:
            assert_close(result[1], expected)
    report = headrace.report(model)
    if name in PARTLY_PYTORCHS:
        assert report.fallback_ops
    else:
        assert_native(model)
        assert report.replays == 1
        assert report.backward_passes == (2 if any(wanted) and name not in ONLY_VIEWS else 0)
