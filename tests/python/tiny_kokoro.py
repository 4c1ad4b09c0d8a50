"""The kokoro package's PyTorch model, with seeded weights."""

import functools
import importlib.util
import sys
import types

import torch

CONFIG = {
    "vocab": {letter: index for index, letter in enumerate(" abcdefghijklmnopqrstuvwxyz", start=1)},
    "n_token": 178,
    "plbert": {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "num_hidden_layers": 2},
    "hidden_dim": 512,
    "style_dim": 128,
    "n_layer": 3,
    "n_mels": 80,
    "max_dur": 3,
    "dropout": 0.2,
    "text_encoder_kernel_size": 5,
    "istftnet": {
        "upsample_kernel_sizes": [20, 12],
        "upsample_rates": [10, 6],
        "gen_istft_hop_size": 5,
        "gen_istft_n_fft": 20,
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "resblock_kernel_sizes": [3, 7, 11],
        "upsample_initial_channel": 512,
    },
}
"""Kokoro-82M's, but for a smaller text model and shorter sounds."""


def package(monkeypatch, folder):
    """Takes the package's place. Its __init__ is passed over, as it imports a text front end that is not needed."""
    found = importlib.util.find_spec("kokoro")
    assert found, "The kokoro package is missing. scripts/setup.sh installs it."
    kokoro = types.ModuleType("kokoro")
    kokoro.__path__ = found.submodule_search_locations
    monkeypatch.setitem(sys.modules, "kokoro", kokoro)
    torch.save({}, folder / "empty.pth")
    kokoro.KModel = functools.partial(
        importlib.import_module("kokoro.model").KModel, "seeded", CONFIG, folder / "empty.pth"
    )
    torch.manual_seed(0)
    return kokoro
