"""Each lowered torch function gives PyTorch's values, dtype, shape and layout, and runs natively."""

import pytest
import torch
import torch.nn.functional as F

import headrace
from helpers import Lambda, assert_close, assert_native

pytestmark = pytest.mark.usefixtures("inference")


def written_through_views(x):
    y = x * 2
    row, flat = y[1], y.view(-1)
    y[:, 1:3] = x[:, :2]
    y.transpose(0, 1)[0].add_(1)
    flat[5:9] *= 3
    row.clamp_(min=-0.5)
    y[0, 0, 0, 0] = 7
    return y, row + 0, flat.sum()


def overwritten_after_a_read(x):
    y = x + 1
    before, alias = y * 2, y.contiguous()
    copy = y.transpose(1, 2).contiguous()
    F.relu(alias, inplace=True)
    y /= 4
    return before, y, copy


def spectrum_with_a_box_scaled(x, box, shifted):
    spectrum = torch.fft.fftn(x, dim=(-2, -1))
    gain = torch.full(x.shape, 1.5, device=x.device)
    gain[(..., *box)] = 0.2
    if not shifted:
        return spectrum * gain
    return torch.fft.ifftshift(torch.fft.fftshift(spectrum, dim=(-2, -1)) * gain, dim=(-2, -1))


def filtered(x, box, shifted):
    return torch.fft.ifftn(spectrum_with_a_box_scaled(x, box, shifted), dim=(-2, -1)).real


# x is float32 [2, 4, 6, 8], and i is int64 [2, 4] with values from 0 to 3.
CASES = {
    "arithmetic": lambda x, i: ((x + 1) * x - 2 / (x.abs() + 1)) / 3 - (1 - x) + torch.add(x, x[0], alpha=2),
    "powers": lambda x, i: (x**2, x.abs() ** 0.5, x.pow(3), 2**x, (x.abs() + 1) ** -0.5, x.square()),
    "functions": lambda x, i: [f(x) for f in (torch.exp, torch.sin, torch.cos, torch.tanh, torch.erf, torch.floor)],
    "roots": lambda x, i: [f(x.abs() + 0.1) for f in (torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal)],
    "activations": lambda x, i: [f(x) for f in (F.relu, F.silu, F.gelu, torch.sigmoid, F.leaky_relu, F.relu6)],
    "tanh_gelu": lambda x, i: F.gelu(x, approximate="tanh"),
    "promotion": lambda x, i: (
        i * 0.5,
        i / 2,
        i + 1,
        i.int() + i,
        x.half() * x,
        x.half() + x[0, 0, 0, 0].floor(),
        (i > 1) * 2,
    ),
    "large_integers": lambda x, i: ((i + 2**40) * 3 - 2**41, i + 2**40 == 2**40 + 1),
    "comparisons": lambda x, i: (x > 0, x <= 0.5, i == 2, i != 2, i >= 1, (x < 0) & (x > -1), ~(i < 2) | (i == 0)),
    "casts": lambda x, i: ((x * 9).long(), x.half().float(), x.bfloat16(), x.double().float(), i.bool(), i.type_as(x)),
    "choices": lambda x, i: (x.clamp(-1, 1), torch.where(x > 0, x, 0.5), x.masked_fill(x > 1, -9), torch.max(x, -x)),
    "finiteness": lambda x, i: ((1 / x.floor()).isinf(), x.log().isnan(), x.log().isfinite()),
    "views": lambda x, i: x.permute(0, 2, 1, 3).flatten(1, 2).unsqueeze(-1).expand(-1, -1, -1, 2).mT.reshape(2, -1) + 1,
    "more_views": lambda x, i: x.unflatten(3, (2, -1)).movedim(1, -1).narrow(1, 1, 3).select(0, -1)[:1].squeeze().neg(),
    "subscripts": lambda x, i: (x[1] + 0, x[..., None, 1:7:2] + 0, x[:, -1, -3:] + 0, x[None, 0, :, 2] + 0),
    "index_tensors": lambda x, i: (x[:, i], x[0][i, i - 4], x.index_select(3, i[0]), F.embedding(i, x[0, 0])),
    "pieces": lambda x, i: [part * 2 for part in (*x.chunk(3, 3), *x.split([1, 3], 1), *x.unbind(0))],
    "joins": lambda x, i: (torch.cat([x, x * 2, x[:, :1]], 1), torch.stack([x, -x], -1), torch.cat([i, i.float()])),
    "repeats": lambda x, i: (x.repeat(2, 1, 1, 3), i.repeat(2, 2, 1), x.repeat_interleave(3, dim=1)),
    "padding": lambda x, i: F.pad(x, (1, 2, 0, 3)),
    "triangles": lambda x, i: (x.triu(1), x.tril()),
    "factories": lambda x, i: (
        torch.zeros(2, 3, device=x.device),
        x.new_ones((2,)),
        torch.full_like(i, 7),
        torch.arange(2, 11, 3, device=x.device),
        torch.arange(5.0, device=x.device),
        torch.tensor([1, 2.5], device=x.device),
        torch.tensor(3, device=x.device),
    ),
    "reductions": lambda x, i: (x.sum(1), x.mean((0, 3), keepdim=True), x.amax(-1), x.min(), x.argmax(2), i.sum()),
    "truth": lambda x, i: ((x > 2).any(), (x > -2).all(dim=1), (i > 0).sum(1)),
    "softmax": lambda x, i: (x.softmax(1), F.softmax(x.half(), -1, dtype=torch.float32)),
    "products": lambda x, i: (x @ x.mT, x @ x[0, 0].T, x.mT @ x[0, 0], torch.bmm(x[0], x[1].mT), x[:1] @ x[:, :1].mT),
    "scaled_products": lambda x, i: (
        torch.addmm(x[0, 0, 0], x[0, 0].T, x[1, 1], beta=0.5),
        torch.baddbmm(x.new_empty(4, 6, 6), x[0], x[1].mT, beta=0, alpha=0.3),
    ),
    "linear": lambda x, i: F.linear(x, x[0, 0], x[1, 1, 1, :6]),
    "conv2d": lambda x, i: (
        F.conv2d(x, x[:, :, :3, :3], x[0, 0, 0, :2], stride=2, padding=1),
        F.conv2d(x, x[:, :2, :2, :4], padding="same", dilation=(2, 1), groups=2),
    ),
    "conv1d": lambda x, i: F.conv1d(x[0], x[1, :, :, :3], stride=2, padding=2),
    "attention": lambda x, i: (
        F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, x[0, 0, :, :6], scale=0.2),
        F.scaled_dot_product_attention(x, x, x, x[:, :1, :1, :6] > -1),
    ),
    "norms": lambda x, i: (
        F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
        F.layer_norm(x, (6, 8), x[0, 0]),
        F.rms_norm(x, (8,), x[0, 0, 0]),
        F.batch_norm(x, x[0, :, 0, 0], x[0, :, 0, 1].abs(), x[0, :, 0, 2], x[0, :, 0, 3]),
    ),
    "resampling": lambda x, i: (
        F.interpolate(x, scale_factor=2.0),
        F.interpolate(x, size=(11, 5)),
        F.max_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 2),
        F.adaptive_avg_pool2d(x, 1),
    ),
    "channels_last": lambda x, i: F.conv2d(x.contiguous(memory_format=torch.channels_last), x[:, :, :1, :1]).relu(),
    "broadcast_layout": lambda x, i: (
        (x[:1, 0] + x[0].mT.contiguous().mT).view(-1, 8),
        x[0, 0, :, :1] * x.mT.contiguous().mT,
    ),
    "float64": lambda x, i: (
        (x.double() * 1e9 / 3).cos().float(),
        (1 / 1e4 ** (torch.arange(0, 8, 2, dtype=torch.float64, device=x.device) / 8) * 1e9).sin(),
        ((i + 2**40).double() - 0.5).long() - 2**40,
    ),
    "bits": lambda x, i: (i & 2, i | 4, i ^ i[0], i << i[1], -i >> 1, 1 << i, i.int() << 31),
    "bytes": lambda x, i: (
        (i * 100).to(torch.uint8) << 1,
        (i * 100).to(torch.uint8).to(torch.int8) - 100,
        (i.to(torch.uint8) >> 1) * x[0, 0, 0, :4].half(),
        (x.sigmoid() * 255).byte().sum(),
    ),
    "views_as_other_dtypes": lambda x, i: (
        x.view(torch.uint8)[..., 6:14].int(),
        x.view(torch.uint8)[..., 4:8].view(torch.float32) * 2,
        x[1].view(torch.int32) >> 23,
    ),
    "composites": lambda x, i: (
        torch.outer(x[0, 0, 0], i[0]),
        torch.addcmul(x, x[0], x[1], value=0.5),
        (x + 1).addcmul_(x, x),
        torch.lerp(x, x[0], 0.3),
        F.mish(x * 20),
        F.mish(x.sigmoid() * torch.finfo(x.dtype).max),
        x.tile(2, 1),
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2),
    ),
    "statistics": lambda x, i: (
        *(torch.linalg.norm(x, dim=1), torch.linalg.vector_norm(x, dim=(1, 2)), x.norm(), x.norm(2, -1, True)),
        *(x.var(), x.var(1, unbiased=False), x.std((2, 3), keepdim=True, correction=2)),
        *x.max(1),
        *torch.min(x, dim=-1, keepdim=True),
    ),
    "ranges": lambda x, i: (
        *torch.meshgrid(x[0, 0, 0], x[0, 0, :, 0], x[0, :, 0, 0], indexing="xy"),
        *torch.meshgrid([i[0], i[:, 0]], indexing="ij"),
        torch.eye(3, 5, device=x.device),
        torch.linspace(0, 0.9, 7, device=x.device),
        torch.logspace(-1, 0, 13, device=x.device),
    ),
    "other_paddings": lambda x, i: (
        F.pad(x, (1, 0, 2, 3), "replicate"),
        F.pad(x, (2, 1, 0, 1), "circular"),
        F.pad(x, (0, 0, 0, 1), value=1.5),
    ),
    "einsum": lambda x, i: [
        result.contiguous()
        for result in (
            torch.einsum("bhqd, bhkd -> bhqk", x, x),
            torch.einsum("...n,d->...nd", x, x[0, 0, 0]),
            torch.einsum("abcd,ebd->cae", [x, x[:, :, 0]]),
            torch.einsum("nhwc->ncwh", x),
        )
    ],
    "frequency_filters": lambda x, i: [
        filtered(x, (slice(2, 4), slice(3, 5)), shifted=True) * 1,
        filtered(x[0, 0, :5, :7], (slice(0, 3), slice(4, 7)), shifted=False) * 1,
    ],
    "written_through_views": lambda x, i: written_through_views(x),
    "overwritten_after_a_read": lambda x, i: overwritten_after_a_read(x),
}


def inputs(device):
    return torch.randn(2, 4, 6, 8, device=device), torch.randint(0, 4, (2, 4), device=device)


def describe(results):
    results = [results] if torch.is_tensor(results) else results
    return [(type(it), it.dtype, it.shape, it.device, it.is_contiguous()) for it in results]


@pytest.mark.parametrize("name", CASES)
def test_rule(device, name):
    model = headrace.accelerate(Lambda(lambda _, x, i: CASES[name](x, i)))
    for _ in range(2):
        given = inputs(device)
        result, expected = model(*given), CASES[name](*given)
        assert describe(result) == describe(expected)
        assert_close(result, expected)
    assert_native(model)
    assert headrace.report(model).replays == 1


def test_spectrum_put_to_any_other_use_is_computed_by_pytorch_with_one_warning(device):
    def forward(_, x):
        y = x * 2
        spectrum = spectrum_with_a_box_scaled(y, (slice(2, 4), slice(3, 5)), shifted=True)
        y.zero_()
        whole = torch.fft.ifftn(spectrum, dim=(-2, -1))
        whole.real.mul_(2)
        return spectrum.abs(), torch.view_as_real(whole) + 1

    model = headrace.accelerate(Lambda(forward))
    with pytest.warns(headrace.HeadraceWarning, match="fft_fftn") as caught:
        results = [(model(x), forward(None, x)) for x, _ in (inputs(device), inputs(device))]
    assert_close(*zip(*results, strict=True))
    assert len(caught) == 1


def test_view_as_another_dtype_that_is_returned_shares_memory(device):
    model = headrace.accelerate(Lambda(lambda _, x: x[1].view(torch.int32)[2:]))
    for x, _ in (inputs(device), inputs(device)):
        model(x).zero_()
        assert not x[1, 2:].any()
        assert x[1, :2].all()


REJECTED = {
    "float8_arithmetic": lambda x, i: x.view(torch.float8_e5m2) + x.view(torch.uint8),
    "bits_of_floats": lambda x, i: x & 1,
    "view_as_a_wider_dtype": lambda x, i: x[..., 1:7].view(torch.int64),
    "einsum": lambda x, i: torch.einsum("abcd,d->abc", x, x[0, 0, :, 0]),
    "shapes": lambda x, i: x + i,
    "product_shapes": lambda x, i: F.linear(x, x[0, 0].T),
    "product_dtypes": lambda x, i: F.linear(x, x[0, 0].half()),
    "channels": lambda x, i: F.conv2d(x, x[:, :3, :3, :3]),
    "groups": lambda x, i: F.group_norm(x, 3),
    "view": lambda x, i: (x + 1).view(5, -1),
    "view_of_a_transpose": lambda x, i: (x + 1).mT.view(-1),
    "axis": lambda x, i: x.transpose(0, 4),
    "permutation": lambda x, i: x.permute(0, 1, 1, 2),
    "subscript": lambda x, i: x[2],
    "expansion": lambda x, i: x.expand(3, -1, -1, -1),
    "concatenation": lambda x, i: torch.cat([x, x[:, :, :2]], 1),
    "in_place_dtype": lambda x, i: (i + 1).add_(0.5),
    "in_place_shape": lambda x, i: (x[0] + 1).add_(x),
    "in_place_overlap": lambda x, i: (x[:1] + 1).expand_as(x).add_(1),
    "integer_mean": lambda x, i: i.mean(),
    "bool_subtraction": lambda x, i: (i > 0) - (i > 1),
    "overflowing_fill": lambda x, i: x.half().masked_fill(x > 0, -1e9),
    "device": lambda x, i: x + x.to("meta").new_zeros(8).to(x.device),
}


@pytest.mark.parametrize("name", REJECTED)
def test_bad_call_raises_plains_own_error_and_the_next_works(device, name):
    model = headrace.accelerate(Lambda(lambda _, x, i, bad: REJECTED[name](x, i) if bad else x + 1))
    given = inputs(device)
    with pytest.raises((RuntimeError, IndexError, ValueError)) as plain:
        REJECTED[name](*given)
    with pytest.raises(plain.type) as ours:
        model(*given, True)
    assert str(ours.value) == str(plain.value)
    assert_close(model(*given, False), given[0] + 1)


@pytest.mark.parametrize("index", [6, -7])
@pytest.mark.parametrize("look_up", [lambda x, i: F.embedding(i, x[0, 0]), lambda x, i: x[0][i * 0 + 1, i]])
def test_index_outside_its_table_is_an_error_and_the_next_call_works(device, look_up, index):
    model = headrace.accelerate(Lambda(lambda _, x, i: look_up(x, i)))
    x, i = inputs(device)
    for _ in range(2):
        with pytest.raises(IndexError):
            model(x, torch.full_like(i, index))
        assert_close(model(x, i), look_up(x, i))
    assert_native(model)
