"""The logic of the training rows of `headrace bench`, on tiny models."""

import os
from dataclasses import replace

import pytest
import torch

import headrace
from headrace.bench.training import experiments, rows, scripts
from headrace.bench.training.workloads import FineTuning, GradientReference
from headrace.bench.workers import Worker
from headrace.bench.workloads import SD15, Denoise
from tiny_workloads import TINY_TEXT, TINY_UNET, TINY_VAE

TINY = FineTuning(TINY_UNET, (64, 48))
TINY_SD15 = Denoise(
    SD15.config | {"block_out_channels": (32,) * 4, "layers_per_block": 1, "cross_attention_dim": 16},
    709_796,
    torch.float32,
)
TINY_ARGUMENTS = {
    "train-sd15-1": (TINY, 1, 1),
    "train-sdxl-lora": (replace(TINY, lora_rank=8), 1, 1),
    "train-memory": (TINY, 2, 1000),
    "train-start": (TINY, 1, (40, 72)),
    "train-script": (scripts.Checkpoint(TINY_SD15, TINY_VAE, TINY_TEXT, 64), (4, 16), 1, False),
}


@pytest.mark.parametrize("row", [row for row in rows.ROWS if row.name in TINY_ARGUMENTS], ids=lambda row: row.name)
def test_each_row_measures_what_its_targets_read(row, device, training, monkeypatch):
    if row.needs and row.needs not in os.environ:
        pytest.skip(f"needs {row.needs}")
    monkeypatch.setattr(experiments, "_WARM_UP_STEPS", 1)
    monkeypatch.setenv("HEADRACE_FORCE_SM80", "0")
    monkeypatch.setenv("ACCELERATE_USE_CPU", str(device == "cpu"))
    measured = {"graphed_ms": 1.0, "efficient_ms": 1.0} if device == "cpu" else {}
    with torch.no_grad():
        measured |= row.experiments[0].func(*TINY_ARGUMENTS[row.name], torch.device(device))
    for target in row.targets:
        assert isinstance(target.value(measured), float)
        assert "Headrace" in target.sides.format_map(measured)


@pytest.mark.parametrize("spoil", [lambda it: it * 1.001, lambda it: it * torch.nan, lambda it: None])
def test_one_wrong_or_missing_gradient_is_not_timed(spoil):
    cpu = torch.device("cpu")
    model, batch = TINY.build(cpu), TINY.batch(1, cpu)
    reference, gradients = GradientReference(TINY, model, batch), TINY.gradients(model, batch)
    assert reference.check(gradients) == 0
    with pytest.raises(headrace.Error, match=r"conv_in\.weight"):
        reference.check(gradients | {"conv_in.weight": spoil(gradients["conv_in.weight"])})


@pytest.mark.skipif(scripts.CHECKOUT not in os.environ, reason=f"needs {scripts.CHECKOUT}")
def test_script_runs_in_a_process_as_the_benchmark_starts_it(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    checkpoint = TINY_ARGUMENTS["train-script"][0]
    with Worker() as worker:
        measured = worker.submit(scripts.script_steps, checkpoint, (2,), 1, False, torch.device("cpu")).result()
    assert measured["difference_2"] < 1e-4
