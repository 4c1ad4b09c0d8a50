"""The experiments of the Vulkan rows, on a tiny model with the CPU in CUDA's place."""

import os

import pytest
import torch
from torch import nn

from headrace.bench import vulkan
from headrace.bench.workloads import Workload
from helpers import open_vulkan

pytestmark = pytest.mark.usefixtures("inference")
CPU = torch.device("cpu")
ROWS = {row.name: row for row in vulkan.ROWS}


class Widen(Workload):
    def construct(self):
        return nn.Sequential(nn.Conv2d(4, 64, 3, padding=1), nn.SiLU(), nn.Conv2d(64, 4, 1))

    def input_shapes(self, latent_width, latent_height):
        return {"x": (1, 4, latent_height, latent_width)}

    def call(self, model, inputs):
        return model(inputs["x"])


TINY = Widen({}, 2628, torch.float32)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    open_vulkan()
    monkeypatch.setattr(os, "environ", os.environ.copy())


def assert_gives_every_figure(row, measured):
    for target in ROWS[row].targets:
        assert target.value(measured) >= 0
        assert target.sides.format(**measured)


def test_against_cuda():
    measured = vulkan.against_cuda({"sd15": (TINY, ((64, 64), (40, 72)))}, CPU)
    assert_gives_every_figure("vulkan-sd15", measured)
    assert measured["sd15_error"] <= 1


def test_without_matrices():
    measured = vulkan.without_matrices(dict.fromkeys(("sd15", "sdxl", "vae"), (TINY, (64, 64))), 64, CPU)
    assert_gives_every_figure("vulkan-no-matrices", measured)
    assert measured["vae_tflops"] > 0


def test_capped():
    measured = vulkan.capped(TINY, (2048, 2048), 12 << 20, CPU)
    assert_gives_every_figure("vulkan-vae-2048", measured)
    assert measured["capped_mib"] <= 12
