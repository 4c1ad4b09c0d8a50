"""Plain stacks of layers, for the tests of memory."""

import os

import pytest
import torch
from torch import nn

MIB = 2**20
GPU = torch.device("cuda", 0)
WIDTH = 1024  # So each layer's weight takes 4 MiB.

needs_the_card_alone = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="other tests share the card")


class Pipeline:
    def __init__(self, **components):
        self.components = components

    def to(self, device):
        for model in self.components.values():
            model.to(device)


def stack(layers):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))))


def rows(count=16):
    return torch.randn(count, WIDTH, device="cuda")
