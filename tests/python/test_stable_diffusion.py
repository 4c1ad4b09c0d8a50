"""Stable Diffusion's models and pipelines run natively, within the fidelity rule."""

import copy

import pytest
import torch

import headrace
import tiny_models
from headrace.measure import relative_error
from helpers import assert_close, assert_faithful, assert_native, twins
from tiny_models import denoise, paint, unet_inputs

pytestmark = pytest.mark.usefixtures("inference")
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
both_families = pytest.mark.parametrize("xl", [False, True], ids=["sd", "sdxl"])


@every_dtype
@both_families
@pytest.mark.parametrize("size", [(16, 16), (13, 9)], ids=["even", "odd"])
def test_unet(device, dtype, xl, size):
    model = tiny_models.unet(xl).to(device)
    assert_faithful(model, denoise, unet_inputs(model, *size), dtype)
    report = headrace.report(model)
    assert (report.backend, report.calls, report.captures, report.plans) == (device, 3, 1, 1)
    assert report.graph_launches == (2 if device == "cuda" else 0)


@every_dtype
@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda vae, latent: vae.decode(latent).sample, (2, 4, 5, 7)),
        (lambda vae, image: vae.encode(image).latent_dist.parameters, (1, 3, 40, 56)),
    ],
    ids=["decode", "encode"],
)
def test_vae(device, dtype, call, shape):
    model = tiny_models.vae().to(device)
    assert_faithful(model, call, [torch.randn(shape, device=device)], dtype)
    assert headrace.report(model).replays == 2


@every_dtype
@pytest.mark.parametrize("projected", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_text_encoder(device, dtype, projected, masked):
    ids = torch.randint(0, tiny_models.VOCABULARY, (2, 77), device=device)
    mask = (torch.arange(77, device=device) < torch.tensor([[77], [30]], device=device)).long() if masked else None
    model = tiny_models.text_encoder(projected).to(device)
    assert_faithful(model, lambda it, *given: it(*given, output_hidden_states=True), [ids, mask], dtype)


def test_unet_needs_no_copy_for_its_layouts_or_concatenations(device):
    model = headrace.accelerate(tiny_models.unet().to(device))
    denoise(model, *unet_inputs(model, 16, 16))
    kernels = headrace.report(model).kernels

    def count(op):
        return sum(launches for name, launches in kernels.items() if name.startswith(op))

    # The sample to channels-last and back, and the time embedding's two swapped halves; on CUDA, three inputs staged.
    assert count("copy") == (7 if device == "cuda" else 4)
    # All that is left unfused is the time embedding's arithmetic.
    assert count("elementwise") <= 5
    assert count("resize") == 0


@both_families
@pytest.mark.parametrize("task", ["", "Img2Img", "Inpaint"])
def test_pipeline(device, xl, task):
    pipe = tiny_models.pipeline(xl, task).to(device)
    expected = paint(pipe, (72, 40))
    assert headrace.accelerate(pipe) is pipe
    assert_close(paint(pipe, (72, 40)), expected)
    assert_native(pipe)
    models = headrace.report(pipe).models
    assert all(report.calls > 0 for report in models.values())
    assert models["unet"].captures == 1 < models["unet"].calls


@pytest.mark.parametrize(
    "scheduler",
    ["PNDM", "EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "DPMSolverMultistep", "UniPCMultistep", "LCM"],
)
def test_scheduler(device, scheduler):
    pipe = tiny_models.pipeline(scheduler=f"{scheduler}Scheduler").to(device)
    expected = paint(pipe)
    assert_close(paint(headrace.accelerate(pipe)), expected)
    assert_native(pipe)
    assert headrace.report(pipe.unet).plans == 1


@pytest.mark.parametrize("steps", [(5, 6), (5.5, 6.5), (torch.tensor(5), torch.tensor(6))], ids=["int", "float", "cpu"])
def test_time_steps_of_any_type_share_a_plan(device, steps):
    plain, model = twins(tiny_models.unet().to(device))
    sample, _, text, added = unet_inputs(model, 8, 8)
    for step in steps:
        assert_close(denoise(model, sample, step, text, added), denoise(plain, sample, step, text, added))
    assert_native(model)
    assert headrace.report(model).plans == 1


def test_sizes_and_batches_in_any_order(device):
    plain, model = twins(tiny_models.unet().to(device))
    for size in [(8, 8, 2), (9, 11, 2), (8, 8, 2), (1, 1, 1), (17, 3, 3), (9, 11, 2)]:
        inputs = unet_inputs(model, *size)
        assert_close(denoise(model, *inputs), denoise(plain, *inputs))
    assert_native(model)
    assert headrace.report(model).captures == 4


@pytest.mark.parametrize("sizes", [[(64, 128), (72, 104)], [(72, 104), (64, 128)]], ids=["round first", "odd first"])
def test_multiples_of_64_and_of_only_8_follow_each_other(device, sizes):
    plain, pipe = twins(tiny_models.pipeline().to(device))
    for size in (*sizes, sizes[0]):
        assert_close(paint(pipe, size, num_inference_steps=3), paint(plain, size, num_inference_steps=3))
    assert_native(pipe)
    assert headrace.report(pipe.unet).captures == 2


def test_channels_last_weights_and_an_attention_mask(device):
    plain, model = twins(tiny_models.unet().to(device, memory_format=torch.channels_last))
    sample, step, text, _ = unet_inputs(model, 8, 8)
    mask = torch.tensor([[1, 1, 1, 1, 0, 0, 0], [1] * 7], device=device)
    result, expected = (it(sample, step, text, encoder_attention_mask=mask).sample for it in (model, plain))
    assert_close(result, expected)
    assert result.stride() == expected.stride()
    assert_native(model)


def test_autocast(device):
    plain, model = twins(tiny_models.unet().to(device))
    inputs = unet_inputs(model, 16, 16)
    truth = denoise(plain, *inputs)
    assert_close(denoise(model, *inputs), truth)
    with torch.autocast(device):
        result, expected = denoise(model, *inputs), denoise(plain, *inputs)
    assert result.dtype == expected.dtype != torch.float32
    assert relative_error(result, truth) <= 1.5 * relative_error(expected, truth)
    assert_native(model)


def test_parts_accelerated_one_by_one_share_the_arena(device):
    pipe = tiny_models.pipeline().to(device)
    expected = paint(pipe)
    headrace.accelerate(pipe.unet)
    headrace.accelerate(pipe.vae.decoder)
    assert_close(paint(pipe), expected)
    assert headrace.report(pipe).models.keys() == {"unet", "vae.decoder"}
    assert_native(pipe)
    unet, decoder = (headrace.api.runners_of(it).popitem()[1] for it in (pipe.unet, pipe.vae.decoder))
    place = pipe.unet.device
    assert unet.programs_on(place).engine_device is decoder.programs_on(place).engine_device


def test_seed_gives_the_same_picture_and_leaves_the_generator_as_plain_does(device):
    pipe = tiny_models.pipeline(task="Img2Img", scheduler="EulerAncestralDiscreteScheduler").to(device)

    def seeded():
        torch.manual_seed(3)
        return paint(pipe, generator=None), torch.rand(4, device=device)

    expected, next_numbers = seeded()
    headrace.accelerate(pipe)
    (first, after_first), (later, after_later) = seeded(), seeded()
    assert_close(first, expected)
    assert torch.equal(first, later)
    assert torch.equal(after_first, next_numbers)
    assert torch.equal(after_later, next_numbers)


@pytest.mark.parametrize("part", ["vae", "decoder"])
def test_float16_vae_that_overflows_gives_the_float32_picture(device, part):
    vae = tiny_models.vae().to(device)
    # Group norms undo the scale, as in SDXL's VAE, but the values in between pass 65504.
    vae.decoder.up_blocks[0].upsamplers[0].conv.weight.mul_(3e5)
    vae.half()
    latent = torch.randn(1, 4, 8, 8, device=device).half()
    truth = copy.deepcopy(vae).float().decode(latent.float()).sample
    assert truth.isfinite().all()
    assert not vae.decode(latent).sample.isfinite().all()

    headrace.accelerate(vae if part == "vae" else vae.decoder)
    with pytest.warns(headrace.HeadraceWarning, match="overflowed float16"):
        first = vae.decode(latent).sample
    assert first.dtype == torch.float16
    # A few roundings to float16 or TF32, of 2^-11 each, on the way through 30 layers.
    assert relative_error(first, truth) < 5e-3
    assert torch.equal(vae.decode(latent).sample, first)
    assert_native(vae)


def test_nan_latent_is_never_a_silent_black_picture(device):
    vae = headrace.accelerate(tiny_models.vae().to(device).half())
    with pytest.warns(headrace.HeadraceWarning, match="NaN or infinity"):
        picture = vae.decode(torch.full((1, 4, 4, 4), torch.nan, device=device).half()).sample
    assert picture.isnan().all()


def test_sdxl_upcasts_its_vae_on_every_call(device):
    pipe = tiny_models.pipeline(xl=True).to(device, torch.float16)
    headrace.accelerate(pipe)
    first, second = paint(pipe), paint(pipe)
    assert first.isfinite().all()
    assert torch.equal(first, second)
    assert_native(pipe)
    assert headrace.report(pipe.vae).plans == 1
