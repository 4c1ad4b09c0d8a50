"""Wan 2.2: its models, its pipelines, and the rules that they brought."""

import copy

import pytest
import torch
import torch.nn.functional as F

import headrace
import tiny_wan
from helpers import Lambda, assert_close, assert_faithful, assert_native, twins

pytestmark = pytest.mark.usefixtures("inference")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def decode(model, latents):
    return model.decode(latents).sample


def kernels_of(model, prefix):
    return sum(count for name, count in headrace.report(model).kernels.items() if name.startswith(prefix))


@DTYPES
@pytest.mark.parametrize(("residual", "batch"), [(True, 1), (False, 2)])
def test_vae_decodes(device, dtype, residual, batch):
    latents = torch.randn(batch, tiny_wan.LATENTS, 4, 3, 5, device=device)
    assert_faithful(tiny_wan.vae(residual).to(device), decode, (latents,), dtype)


@DTYPES
@pytest.mark.parametrize("residual", [True, False])
def test_vae_encodes(device, dtype, residual):
    clip = torch.randn(1, 3, 9, 32, 48, device=device)
    model = tiny_wan.vae(residual).to(device)
    assert_faithful(model, lambda vae, x: vae.encode(x).latent_dist.parameters, (clip,), dtype)


def test_vae_memory_does_not_grow_with_the_clip(device):
    def peak_bytes_but_the_frames(frames):
        """The arena holds the frames once, until the last step rearranges them into the result."""
        model = headrace.accelerate(tiny_wan.vae().to(device))
        clip = decode(model, torch.randn(1, tiny_wan.LATENTS, frames, 6, 6, device=device))
        return headrace.report(model).peak_bytes - clip.nbytes

    short, *longer = map(peak_bytes_but_the_frames, (4, 7, 10))
    assert max(longer) <= 1.02 * short


@DTYPES
@pytest.mark.parametrize("timestep_for_each_token", [False, True])
def test_transformer(device, dtype, timestep_for_each_token):
    latents = torch.randn(1, tiny_wan.LATENTS, 3, 6, 10, device=device)
    timestep = torch.randint(1000, (1, 45) if timestep_for_each_token else (1,), device=device)
    text = torch.randn(1, 11, tiny_wan.TEXT_WIDTH, device=device)
    model = tiny_wan.transformer().to(device)
    assert_faithful(model, lambda it, *inputs: it(*inputs).sample, (latents, timestep, text), dtype)
    assert headrace.report(model).replays == 2


@DTYPES
def test_text_encoder(device, dtype):
    ids = torch.randint(32, (2, 40), device=device)
    mask = (torch.arange(40, device=device) < torch.tensor([[9], [33]], device=device)).long()
    assert_faithful(tiny_wan.text_encoder().to(device), lambda it, *x: it(*x).last_hidden_state, (ids, mask), dtype)


@pytest.mark.parametrize("name", ["WanPipeline", "WanImageToVideoPipeline"])
def test_pipeline(device, name):
    pipe = tiny_wan.pipeline(name).to(device)
    settings = {"width": 64, "height": 32, "num_frames": 9, "num_inference_steps": 2, "max_sequence_length": 16}
    if "Image" in name:
        pytest.importorskip("ftfy")
        settings["image"] = torch.rand(1, 3, 32, 64)

    def film():
        return pipe(prompt="a cat", generator=torch.Generator().manual_seed(1), output_type="pt", **settings).frames

    expected = film()
    headrace.accelerate(pipe)
    assert_close(film(), expected)
    assert_native(pipe)


@pytest.mark.parametrize(
    ("taps", "settings"),
    [
        (3, {"padding": 1}),
        (1, {}),
        ((1, 2, 2), {"stride": (1, 2, 2)}),
        (2, {"stride": 2}),
        ((3, 1, 1), {"stride": (2, 1, 1), "padding": (2, 0, 0)}),
        ((1, 3, 3), {"stride": (3, 1, 1), "padding": 1}),
        ((2, 3, 2), {"dilation": (2, 1, 3), "padding": "same", "bias": False}),
        (3, {"groups": 2, "stride": (9, 1, 1), "padding": (4, 0, 1), "dilation": (2, 1, 1)}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv3d(device, taps, settings):
    plain, model = twins(torch.nn.Conv3d(16, 24, taps, **settings).to(device))
    for frames in (2, 5):
        x = torch.randn(2, 16, frames, 7, 8, device=device)
        assert_close(model(x), plain(x))
    assert_native(model)


def test_growing_conv3d_keeps_its_kernels_and_its_memory_grows_evenly():
    """A cliff in time comes from another algorithm once a workspace is too large. Here the size changes neither."""
    plain, kernels, peaks = torch.nn.Conv3d(16, 16, 3, padding=1), [], []
    for frames in range(4, 132, 8):
        model, x = headrace.accelerate(copy.deepcopy(plain)), torch.randn(1, 16, frames, 48, 48)
        assert_close(model(x), plain(x))
        assert_native(model)
        kernels.append(headrace.report(model).kernels)
        peaks.append(headrace.report(model).peak_bytes)
    assert all(it == kernels[0] for it in kernels)
    steps = torch.tensor(peaks).diff()
    assert 0 < steps.max() <= 1.1 * steps.min()


def test_causal_block_takes_one_norm_and_one_convolution(device):
    def block(self, x):
        normalised = F.normalize(x.float(), dim=1).to(x.dtype) * 4.0 * self.gamma + self.offset
        return self.conv(F.pad(F.silu(normalised), (1, 1, 1, 1, 2, 0))) + x

    gamma, offset = (torch.nn.Parameter(torch.randn(16, 1, 1, 1)) for _ in range(2))
    model = Lambda(block, gamma=gamma, offset=offset, conv=torch.nn.Conv3d(16, 16, 3)).to(device)
    x = torch.randn(1, 16, 4, 6, 7, device=device).contiguous(memory_format=torch.channels_last_3d)
    assert_faithful(model, lambda it, x: it(x), (x,), torch.bfloat16)
    # In each of three calls. One tiny elementwise kernel multiplies the scales, and one makes the padding's zero.
    assert [kernels_of(model, prefix) for prefix in ("layer_norm", "conv2d", "elementwise")] == [3, 3, 6]


def strided_writes(self, x):
    y = torch.zeros_like(x)
    y[..., 1::2] = x[..., ::2]
    y[:, 4::3] = x[:, :1] * 2
    y[:, 1:5:2] += 1
    return y


def shared_norm(self, x):
    y = F.normalize(x, dim=-1)
    return y * x[0, 0] + y


@pytest.mark.parametrize(
    "function",
    [
        strided_writes,
        shared_norm,
        lambda self, x: F.normalize(x * (x > 1), dim=0),
        lambda self, x: F.normalize(x, dim=1, eps=3.0),
        # As many rows as columns, and the factor belongs to the rows.
        lambda self, x: F.normalize(x[0], dim=-1) * x[1, :, :1] + x[1, :1],
        lambda self, x: (F.layer_norm(x, (6,)) + x[0, 0]) * x[1, 1],
        lambda self, x: F.silu(F.layer_norm(x, (6,))) * x[1, 1],
        lambda self, x: F.interpolate(x[None], scale_factor=(2.0, 4.0), mode="nearest-exact"),
        lambda self, x: torch.cat([x[:, -2:].clone(), x], 1),
    ],
)
def test_rules_and_near_misses_of_fusions(device, function):
    plain, model = twins(Lambda(function, anchor=torch.nn.Parameter(torch.zeros(1, device=device))))
    x = torch.randn(2, 6, 6, device=device)
    assert_close(model(x), plain(x))
    assert_native(model)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize(
    "settings",
    [
        {"scale_factor": 2},
        {"scale_factor": (1.0, 2.0, 2.0), "mode": "nearest-exact"},
        {"scale_factor": (3, 1, 1)},
        {"size": (7, 3, 11)},
        {"size": 2},
    ],
    ids=str,
)
def test_nearest_resizing_of_clips(device, settings, layout):
    plain, model = twins(Lambda(lambda self, x: F.interpolate(x, **settings)))
    x = torch.randn(2, 3, 3, 4, 5, device=device).contiguous(memory_format=layout)
    result, expected = model(x), plain(x)
    assert torch.equal(result, expected)
    assert result.stride() == expected.stride()
    assert_native(model)


def test_nearest_exact_at_other_ratios_is_left_to_pytorch(device):
    plain, model = twins(Lambda(lambda self, x: F.interpolate(x, size=(5, 7), mode="nearest-exact")))
    x = torch.randn(1, 2, 3, 4, device=device)
    assert torch.equal(model(x), plain(x))


@DTYPES
def test_attention_with_a_head_wider_than_the_kernels(device, dtype):
    tokens = 4200 if device == "cuda" else 35  # Over 4096, the queries are taken in blocks.
    inputs = tuple(torch.randn(3, 1, 1, tokens, 520, device=device))
    model = Lambda(lambda self, *x: F.scaled_dot_product_attention(*x))
    assert_faithful(model, lambda it, *x: it(*x), inputs, dtype)
