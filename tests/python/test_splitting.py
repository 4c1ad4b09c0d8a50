"""Models under a budget too small to run them whole."""

import copy
import re

import pytest
import torch
from diffusers import AutoencoderKLHunyuanVideo
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention

import headrace
import tiny_models
import tiny_wan
from headrace.measure import relative_error
from helpers import FLOAT32_TOLERANCE, assert_close, assert_faithful, assert_native, twins

pytestmark = pytest.mark.usefixtures("inference")


def decode(vae, latents):
    return vae.decode(latents).sample


def share_of_whole(share, model, call, *inputs):
    """A budget with that share of the working memory of the unsplit call, and on a GPU the weights."""
    twin = headrace.accelerate(copy.deepcopy(model))
    call(twin, *inputs)
    report = headrace.report(twin)
    assert report.split_ops == 0
    weight_bytes = sum(weight.nbytes for weight in model.parameters() if weight.is_cuda)
    return int((report.peak_bytes - weight_bytes) * share) + weight_bytes


def assert_split_within(budget, model):
    report = headrace.report(model)
    assert report.split_ops > 0
    assert "were split" in repr(report)
    assert report.peak_bytes <= budget
    assert_native(model)


def check_split(share, model, call, *inputs, dtype=torch.float32):
    model, inputs = model.to(dtype), [it.to(dtype) if it.is_floating_point() else it for it in inputs]
    budget = share_of_whole(share, model, call, *inputs)
    assert_faithful(model, call, inputs, dtype, memory_budget=budget)
    assert_split_within(budget, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decode(device, dtype):
    check_split(0.4, tiny_models.vae().to(device), decode, torch.randn(1, 4, 61, 40, device=device), dtype=dtype)


def test_no_row_of_a_batch_shows_a_seam(device):
    vae, latents = tiny_models.vae().to(device), torch.randn(2, 4, 45, 27, device=device)
    expected, budget = decode(vae, latents), share_of_whole(0.4, vae, decode, latents)
    pictures = decode(headrace.accelerate(vae, memory_budget=budget), latents)
    assert ((pictures - expected).norm(dim=(1, 3)) / expected.norm(dim=(1, 3))).max() <= FLOAT32_TOLERANCE
    assert_split_within(budget, vae)


def assert_every_frame_matches(clip, expected):
    assert clip.shape == expected.shape
    errors = [relative_error(*frames) for frames in zip(clip.unbind(2), expected.unbind(2), strict=True)]
    assert max(errors) <= FLOAT32_TOLERANCE


@pytest.mark.parametrize("latent_frames", [2, 3])
def test_every_frame_of_a_split_clip(device, latent_frames):
    vae, latents = tiny_wan.vae().to(device), torch.randn(1, tiny_wan.LATENTS, latent_frames, 23, 6, device=device)
    # With more room, a GPU would rather keep the frame cache on the host than split.
    share = 0.3 if device == "cuda" else 0.9
    expected, budget = decode(vae, latents), share_of_whole(share, vae, decode, latents)
    assert expected.shape[2] == 4 * latent_frames - 3
    assert_every_frame_matches(decode(headrace.accelerate(vae, memory_budget=budget), latents), expected)
    assert_split_within(budget, vae)


@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
def test_every_frame_of_a_clip_whose_last_chunk_is_short(device):
    """Wan's chunks are all one latent frame. This VAE takes five, three apart, which leaves one or two at the end."""
    vae = AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=4
    )
    plain, vae = twins(vae.eval().to(device))
    for latent_frames in (7, 8):
        latents = torch.randn(1, 4, latent_frames, 2, 3, device=device)
        assert_every_frame_matches(decode(vae, latents), decode(plain, latents))
    report = headrace.report(vae)
    assert report.plain_calls == 0
    assert "conv3d" not in report.fallback_ops


def test_resizing_between_convolutions_of_clips(device):
    nn = torch.nn
    layers = nn.Sequential(nn.Conv3d(3, 32, 3, padding=1), nn.Upsample(scale_factor=2), nn.Conv3d(32, 2, 3, padding=1))
    check_split(0.4, layers.to(device), lambda model, x: model(x), torch.randn(1, 3, 8, 96, 64, device=device))


def test_encode_at_an_odd_size(device):
    picture = torch.randn(1, 3, 403, 250, device=device)
    check_split(0.5, tiny_models.vae().to(device), lambda vae, x: vae.encode(x).latent_dist.mean, picture)


def test_unet(device):
    unet = tiny_models.unet(xl=True).to(device)
    *inputs, added = tiny_models.unet_inputs(unet, 96, 64)
    check_split(0.8, unet, lambda *arguments: tiny_models.denoise(*arguments, added), *inputs)


def test_transformer_block(device):
    block = BasicTransformerBlock(64, 2, 32, ff_inner_dim=2048).eval().to(device)
    check_split(0.4, block, lambda model, x: model(x), torch.randn(2, 1501, 64, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.7, 0.35])
def test_wide_float32_attention_needs_less_scratch_in_strips(share):
    block = Attention(256, heads=1, dim_head=256).eval().cuda()
    x = torch.randn(1, 12_001, 256, device="cuda")
    whole = headrace.accelerate(copy.deepcopy(block))
    assert_close(whole(x), block(x))
    if "attention_halved" not in headrace.report(whole).kernels:
        assert torch.cuda.get_device_capability() != (9, 0)
        pytest.skip("only Hopper's kernel needs scratch")
    check_split(share, block, lambda model, x: model(x), x)
    assert share < 0.5 or headrace.report(block).kernels["attention_halved"] > headrace.report(block).calls


@pytest.mark.parametrize("activation", [torch.nn.GELU, torch.nn.Tanh])
@pytest.mark.parametrize("shape", [(1, 4001, 8), (2, 2001, 8), (3, 5, 301, 8), (1001, 3, 8)])
def test_feed_forward_alone(device, activation, shape):
    layers = torch.nn.Sequential(torch.nn.Linear(8, 512), activation(), torch.nn.Linear(512, 8)).to(device)
    check_split(0.2, layers, lambda model, x: model(x), torch.randn(shape, device=device))


@pytest.mark.parametrize(
    ("build", "shape"),
    [(tiny_models.vae, (1, 4, 32, 24)), (tiny_wan.vae, (1, tiny_wan.LATENTS, 3, 24, 8))],
    ids=["picture", "clip"],
)
def test_a_refusal_names_the_least_budget_and_that_one_works(device, build, shape):
    vae, latents = build().to(device), torch.randn(shape, device=device)
    expected = decode(vae, latents)
    with pytest.raises(torch.OutOfMemoryError) as error:
        decode(headrace.accelerate(vae, memory_budget="1KiB"), latents)
    assert headrace.report(vae).kernels == {}
    least = int(re.search(r"(\d+) bytes", str(error.value))[1])
    assert_close(decode(headrace.accelerate(vae, memory_budget=least), latents), expected)
    assert_split_within(least, vae)
