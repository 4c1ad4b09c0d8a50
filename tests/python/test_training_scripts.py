"""Whole training scripts: diffusers' own, from the checkout that HEADRACE_DIFFUSERS names, and the example."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import headrace
import tiny_models
from headrace.bench.training.scripts import CHECKOUT, run_script, write_pictures
from helpers import assert_close, assert_native

pytestmark = pytest.mark.usefixtures("training")

STEPS = 4


@pytest.fixture
def folder(tmp_path):
    tiny_models.pipeline(scheduler="DDPMScheduler").save_pretrained(tmp_path / "model")
    write_pictures(tmp_path / "pictures", 8, 64)
    return tmp_path


@pytest.mark.skipif(CHECKOUT not in os.environ, reason=f"needs {CHECKOUT}, a checkout of diffusers")
@pytest.mark.parametrize(
    ("script", "options", "saved"),
    [
        ("train_text_to_image.py", ["--use_ema"], "unet/diffusion_pytorch_model.safetensors"),
        ("train_text_to_image.py", ["--validation_prompts=a cat", "--validation_epochs=1"], None),
        ("train_text_to_image.py", ["--mixed_precision=bf16", "--gradient_checkpointing"], None),
        ("train_text_to_image_lora.py", ["--validation_prompt=a cat"], "pytorch_lora_weights.safetensors"),
        ("train_text_to_image_lora.py", ["--mixed_precision=bf16"], None),
    ],
)
def test_diffusers_scripts_give_plains_losses_with_one_line_added(folder, script, options, saved, device, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", str(device == "cpu"))
    options = [*options, "--resolution=64", "--train_batch_size=2", "--gradient_accumulation_steps=2"]
    options += [f"--max_train_steps={STEPS}", "--learning_rate=1e-3", "--lr_warmup_steps=0", "--adam_epsilon=1e-4"]
    options += ["--num_validation_images=1"] if "lora" in script else []
    runs, weights = [], []
    for accelerated in (False, True):
        runs.append(run_script(script, folder, options, accelerated))
        weights += [safetensors.torch.load_file(folder / "out" / saved)] if saved else []
    plain, ours = runs
    assert ours.losses == pytest.approx(plain.losses, rel=2e-2 if "--mixed_precision=bf16" in options else 1e-4)
    if saved:
        assert_close(*(torch.cat([it.flatten() for it in side.values()]) for side in weights))
    for model in ours.models:
        assert_native(model)
    report = headrace.report(ours.models[0])
    assert report.backward_passes == 2 * STEPS
    assert report.replays >= 2 * STEPS - 2


def test_example_learns_and_saves_a_lora_that_loads(folder, monkeypatch, capsys):
    arguments = [str(folder / "pictures"), f"--model={folder / 'model'}", f"--out={folder / 'lora'}"]
    monkeypatch.setattr(sys, "argv", ["fine_tune.py", *arguments, "--size=64", "--steps=3", "--prompt=a cat"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"), run_name="__main__")
    assert "3 backward passes" in capsys.readouterr().out
    weights = safetensors.torch.load_file(folder / "lora" / "pytorch_lora_weights.safetensors")
    assert all(it.any() for it in weights.values())
    pipe = tiny_models.pipeline()
    pipe.load_lora_weights(folder / "lora")
    assert len([name for name, _ in pipe.unet.named_parameters() if "lora" in name]) == len(weights)
