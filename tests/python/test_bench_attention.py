"""The attention rows of `headrace bench`, at a tiny size."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend

import headrace
from headrace.bench import attention

TINY = attention.Sizes(1, 2, 40, 24, 16)


@pytest.fixture
def experiment(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(attention, "_PEERS", dict.fromkeys(attention._PEERS, SDPBackend.FLASH_ATTENTION))
        monkeypatch.setattr(attention, "_busy_us", lambda calls: {f"{side}_us": 1.0 for side in calls})
    monkeypatch.setattr(attention, "os", SimpleNamespace(environ={}))  # This process keeps its kernels.
    return lambda row: row.experiments[0].func([TINY], *row.experiments[0].args[1:], torch.device(device))


@pytest.mark.parametrize("row", attention.ROWS, ids=lambda row: row.name)
def test_each_row_measures_what_its_targets_read(row, experiment):
    tiny = experiment(row)
    all_sizes = row.experiments[0].args[0]
    measured = {key.replace(TINY.name, sizes.name): value for sizes in all_sizes for key, value in tiny.items()}
    assert attention.os.environ == ({"HEADRACE_FORCE_SM80": "1"} if row.name.endswith("sm80") else {})
    for target in row.targets:
        assert target.value(measured) > 0
        assert "Headrace" in target.sides.format_map(measured)


def test_a_wrong_gradient_fails_the_row(experiment, monkeypatch):
    right = headrace.attention
    monkeypatch.setattr(headrace, "attention", lambda q, k, v: right(q, k, v + 0.01 * (v - v.detach())))
    with pytest.raises(headrace.Error, match="as far from float32"):
        experiment(attention.ROWS[0])
