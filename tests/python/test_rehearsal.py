"""A pipeline whose decode could not fit is refused before its steps."""

import re

import pytest
import torch

import headrace
import tiny_models
import tiny_wan
from helpers import assert_close

pytestmark = pytest.mark.usefixtures("inference")


def paint(pipe, **settings):
    generator = torch.Generator().manual_seed(1)
    return pipe("a cat", width=128, height=128, num_inference_steps=2, generator=generator, **settings)[0]


def film(pipe, **settings):
    clip = {"width": 64, "height": 96, "num_frames": 5, "max_sequence_length": 16}
    return pipe("a cat", num_inference_steps=2, generator=torch.Generator().manual_seed(1), **clip, **settings)[0]


def least_named(error):
    return int(re.search(r"(\d+) bytes", str(error.value))[1])


def with_vae_in(pipe, budget):
    headrace.accelerate(pipe)
    headrace.accelerate(pipe.vae, memory_budget=budget)
    return pipe


@pytest.mark.parametrize(
    ("build", "make", "denoiser"),
    [(tiny_models.pipeline, paint, "unet"), (tiny_wan.pipeline, film, "transformer")],
    ids=["picture", "clip"],
)
def test_job_is_refused_before_its_first_step_and_runs_in_the_budget_named(device, build, make, denoiser):
    pipe = build().to(device)
    expected = make(pipe, output_type="pt")
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError, match="its steps were not run") as error:
            make(with_vae_in(pipe, "1KiB"), output_type="pt")
    assert headrace.report(getattr(pipe, denoiser)).calls == 0
    assert_close(make(with_vae_in(pipe, least_named(error)), output_type="pt"), expected)
    assert headrace.report(pipe.vae).calls == 1


def test_job_that_asks_for_latents_is_not_refused_for_the_decode(device):
    pipe = tiny_models.pipeline().to(device)
    expected = paint(pipe, output_type="latent")
    assert_close(paint(with_vae_in(pipe, "1KiB"), output_type="latent"), expected)


def test_vae_that_the_pipeline_will_cast_is_judged_in_float32_and_left_as_it_was(device):
    pipe = tiny_models.pipeline(xl=True).to(device, torch.float16)
    with pytest.raises(torch.OutOfMemoryError, match="its steps were not run") as error:
        paint(with_vae_in(pipe, "1KiB"), output_type="pt")
    assert pipe.vae.dtype == torch.float16
    assert paint(with_vae_in(pipe, least_named(error)), output_type="pt").isfinite().all()


def test_hooks_on_the_vae_see_only_the_real_decode(device):
    pipe, seen = tiny_models.pipeline().to(device), []
    pipe.vae.decoder.register_forward_pre_hook(lambda *_: seen.append(True))
    paint(with_vae_in(pipe, "8MiB"), output_type="pt")
    assert len(seen) == 1
