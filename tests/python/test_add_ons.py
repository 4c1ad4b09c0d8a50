"""What is added to a warm pipeline, or set between its calls, takes effect, stays native and can be taken back."""

import copy

import diffusers
import pytest
import torch

import changes
import headrace
import tiny_models
from changes import Twins, differ, small_pipeline
from helpers import assert_close, assert_faithful, assert_native

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def twins(device, inference):
    return Twins(small_pipeline(device))


def extend(twins, pipeline_class, **parts):
    """Another pipeline around the same warm models, as `from_pipe` makes one."""
    twins.plain = pipeline_class.from_pipe(twins.plain, **copy.deepcopy(parts))
    twins.ours = pipeline_class.from_pipe(twins.ours, **{name: headrace.accelerate(it) for name, it in parts.items()})
    twins.do(lambda pipe: pipe.set_progress_bar_config(disable=True))


def test_controlnet_strength_and_last_step_need_no_new_plan(twins):
    base, pipes = twins.paint(), (twins.plain, twins.ours)
    extend(twins, diffusers.StableDiffusionControlNetPipeline, controlnet=changes.controlnet(twins.plain.unet))
    image = torch.rand(1, 3, 64, 64)
    pictures = [
        twins.paint(image=image, controlnet_conditioning_scale=strength, control_guidance_end=end)
        for strength, end in ((1.0, 1.0), (0.4, 1.0), (0.4, 0.5))
    ]
    assert twins.counts() == (2, 2)
    assert twins.counts("controlnet") == (3, 1)
    assert differ(base, *pictures, twins.paint(image=image, guess_mode=True))
    twins.plain, twins.ours = pipes
    assert torch.equal(twins.paint(), base)
    assert twins.counts() == (2, 2)


def test_two_controlnets(twins):
    both = diffusers.MultiControlNetModel([changes.controlnet(twins.plain.unet) for _ in range(2)])
    extend(twins, diffusers.StableDiffusionControlNetPipeline, controlnet=both)
    images = [torch.rand(1, 3, 64, 64) for _ in range(2)]
    assert differ(*(twins.paint(image=images, controlnet_conditioning_scale=it) for it in ([1.0, 0.2], [0.2, 1.0])))
    assert twins.counts("controlnet") == (2, 1)


def test_ip_adapter_scales(twins, device):
    base = twins.paint()
    twins.do(changes.load_ip_adapter)
    pictures = []
    for scale in (1.0, 0.5, 0.0):
        twins.do(lambda pipe, scale=scale: pipe.set_ip_adapter_scale(scale))
        pictures.append(twins.paint(**changes.image_prompt(device)))
    assert differ(*pictures)
    # At 0, diffusers skips the adapter's attention.
    assert twins.counts() == (4, 3)
    twins.do(lambda pipe: pipe.unload_ip_adapter())
    assert torch.equal(twins.paint(), base)
    assert twins.counts()[1] == 3


@pytest.mark.parametrize("size", [(64, 64), (72, 40)], ids=["even", "odd"])
def test_freeu(twins, size):
    pictures = [twins.paint(size=size)]
    for settings in (changes.FREEU, changes.FREEU | {"s1": 0.3, "b2": 1.1}):
        twins.do(lambda pipe, settings=settings: pipe.enable_freeu(**settings))
        pictures.append(twins.paint(size=size))
    assert differ(*pictures)
    assert twins.counts() == (3, 2)
    twins.do(lambda pipe: pipe.disable_freeu())
    assert torch.equal(twins.paint(size=size), pictures[0])
    assert twins.counts()[1] == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fidelity_of_freeu(device, dtype):
    unet = tiny_models.unet(xl=True).to(device)
    unet.enable_freeu(**changes.FREEU)
    assert_faithful(unet, tiny_models.denoise, tiny_models.unet_inputs(unet, 16, 12), dtype)


def test_animatediff(twins, device):
    base, pipes = twins.paint(), (twins.plain, twins.ours)
    adapter = diffusers.MotionAdapter((32, 32), 1, motion_num_attention_heads=2, motion_norm_num_groups=8).to(device)
    twins.plain, twins.ours = (diffusers.AnimateDiffPipeline.from_pipe(it, motion_adapter=adapter) for it in pipes)
    # The pipeline builds a UNet of its own.
    twins.do(lambda pipe: (pipe.to(device).unet.eval(), pipe.set_progress_bar_config(disable=True)))
    headrace.accelerate(twins.ours.unet)

    def film(pipe, frames):
        generator = torch.Generator().manual_seed(1)
        return pipe("a cat", frames, 32, 32, 3, generator=generator, output_type="pt").frames

    for frames in (4, 3, 4):
        assert_close(film(twins.ours, frames), film(twins.plain, frames))
    assert_native(twins.ours)
    assert twins.counts() == (2, 2)
    twins.plain, twins.ours = pipes
    assert torch.equal(twins.paint(), base)


def test_textual_inversion(device):
    pipe = small_pipeline(device)
    pipe.text_encoder.resize_token_embeddings(len(pipe.tokenizer))
    twins = Twins(pipe, prompt="a <pet>")
    base, embedding = twins.paint(), torch.randn(2, tiny_models.TEXT_WIDTH)
    twins.do(lambda pipe: pipe.load_textual_inversion({"<pet>": embedding.clone()}))
    assert differ(base, twins.paint())
    twins.do(lambda pipe: pipe.unload_textual_inversion())
    assert torch.equal(twins.paint(), base)
    assert twins.counts() == (1, 1)


def test_long_prompts(twins, device):
    for tokens in (16, 48, 231, 16):
        wanted, unwanted = torch.randn(2, 1, tokens, tiny_models.TEXT_WIDTH, device=device)
        twins.paint(prompt=None, prompt_embeds=wanted, negative_prompt_embeds=unwanted)
    assert twins.counts() == (3, 3)


def test_attention_slicing_and_fused_projections(twins):
    base = twins.paint()
    for on, off in (
        (lambda pipe: pipe.enable_attention_slicing(), lambda pipe: pipe.disable_attention_slicing()),
        (lambda pipe: pipe.fuse_qkv_projections(vae=False), lambda pipe: pipe.unfuse_qkv_projections(vae=False)),
    ):
        twins.do(on)
        assert_close(twins.paint(), base)
        twins.do(off)
        assert torch.equal(twins.paint(), base)
    assert twins.counts()[1] == 3


def test_vae_slicing_and_tiling(twins):
    twins.settings = {"size": (96, 64), "num_images_per_prompt": 2}
    whole = twins.paint()
    twins.do(lambda pipe: pipe.vae.enable_slicing())
    assert_close(twins.paint(), whole)
    twins.do(
        lambda pipe: (pipe.vae.enable_tiling(), vars(pipe.vae).update(tile_latent_min_size=8, tile_sample_min_size=64))
    )
    assert differ(twins.paint(), whole)
    twins.paint()
    twins.do(lambda pipe: (pipe.vae.disable_tiling(), pipe.vae.disable_slicing()))
    assert torch.equal(twins.paint(), whole)
    assert twins.counts("vae")[1] == 3
