"""Capture runs the Python of only one of several blocks that are alike, and of every block that is not."""

import copy
import itertools
import random
import types

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models import activations, attention
from torch import nn

import headrace
import tiny_models
from headrace import hosts, programs
from headrace.bench.changes import add_lora
from headrace.capture.fragments import Fragment
from helpers import Lambda, assert_close, assert_native, twins

pytestmark = pytest.mark.usefixtures("inference")

DEPTH = 6


@pytest.fixture
def repeats(monkeypatch):
    """Gains an item for each block whose Python is skipped."""
    seen, repeat = [], Fragment.repeat
    monkeypatch.setattr(Fragment, "repeat", lambda *args: seen.append(None) or repeat(*args))
    return seen


@pytest.fixture
def as_a_library(monkeypatch):
    """Has the tests' own code pass for a library's."""
    monkeypatch.setattr(hosts, "is_library_code", lambda _code: True)


def transformer(device):
    settings = {"in_channels": 8, "num_layers": DEPTH, "norm_num_groups": 2, "cross_attention_dim": 8}
    model = diffusers.Transformer2DModel(num_attention_heads=2, attention_head_dim=4, **settings)
    return model.to(device).eval(), (torch.randn(2, 8, 4, 4, device=device), torch.randn(2, 3, 8, device=device))


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 8), function

    def forward(self, *args):
        return self.function(self, *args)


def in_turn(model, x):
    for block in model.blocks:
        x = block(x)
    return x


def stack(function, loop=in_turn):
    return Lambda(loop, blocks=nn.ModuleList(Block(function) for _ in range(DEPTH)))


@pytest.mark.parametrize("lora", [False, True])
def test_graph_is_the_one_that_the_python_would_have_built(device, lora, repeats, monkeypatch):
    tiny_models.text_encoder()  # As in a pipeline. Building one patches nn.Module.
    keys, get = [], programs.Programs.get
    monkeypatch.setattr(programs.Programs, "get", lambda *args: keys.append(args[1].key()) or get(*args))
    model = tiny_models.unet(xl=True).to(device)
    if lora:
        add_lora(model, rank=2)
    inputs, plain = tiny_models.unet_inputs(model, 8, 8), copy.deepcopy(model)
    whole, model = headrace.accelerate(copy.deepcopy(model), replay=False), headrace.accelerate(model)

    expected = tiny_models.denoise(whole, *inputs)
    assert not repeats
    for _ in range(2):
        assert torch.equal(tiny_models.denoise(model, *inputs), expected)
    assert len(repeats) >= 4
    assert keys[0] == keys[1]
    assert_close(expected, tiny_models.denoise(plain, *inputs))
    assert headrace.report(model).native_ops == 2 * headrace.report(whole).native_ops
    assert headrace.report(model).replays == 1
    assert not any("_compiled_call_impl" in vars(module) for module in model.modules())


def misaligned(layer):
    layer.weight.data = torch.cat([layer.weight.new_zeros(1), layer.weight.flatten()])[1:].view_as(layer.weight)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.attn1, "rescale_output_factor", 0.5),
        lambda block: setattr(block.norm2, "eps", 1.0),
        lambda block: setattr(block.ff.net[2], "bias", None),
        lambda block: block.ff.net.append(nn.SiLU()),
        lambda block: block.set_chunk_feed_forward(1),
        lambda block: setattr(block.attn1.to_q.weight, "data", block.attn1.to_q.weight.t()),
        lambda block: misaligned(block.attn1.to_v),
    ],
    ids=["number", "epsilon", "bias", "layer", "branch", "strides", "alignment"],
)
def test_one_block_that_differs_runs_its_own_python(device, change, repeats):
    model, inputs = transformer(device)
    plain, model = twins(model)
    assert_close(model(*inputs).sample, plain(*inputs).sample)
    alike = len(repeats)
    for each in (plain, model):
        change(each.transformer_blocks[-2])
    assert_close(model(*inputs).sample, plain(*inputs).sample)
    assert len(repeats) - alike == alike - 1 > 0
    assert_native(model)


COUNTER = itertools.count()


def counted(function):
    """As attention editors do, it tells blocks apart by counting its calls in a global."""
    return lambda *args, **kwargs: function(*args, **kwargs) * (next(COUNTER) % DEPTH)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (attention.FeedForward, "forward"),
        (F, "gelu"),
        (activations, "F"),
    ],
    ids=["class", "functional", "global"],
)
def test_code_of_others_runs_for_every_block(owner, name, repeats, monkeypatch):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, types.SimpleNamespace(gelu=counted(F.gelu)) if name == "F" else counted(original))
    model, inputs = transformer("cpu")
    plain, model = twins(model)
    assert_close(model(*inputs).sample, plain(*inputs).sample)
    assert not repeats


def writes_to_its_argument(block, x):
    return block.layer(x.mul_(0.5)) + x


def counts_its_calls(block, x):
    block.calls = getattr(block, "calls", 0) + 1
    return block.layer(x)


def keeps_its_result(block, x):
    block.kept = block.layer(x)
    return block.kept + 1


def twice_with_arguments_kept(model, x):
    arguments = [x + 1]
    for block in (*model.blocks, *model.blocks):
        arguments.append(block(arguments[-1]))
    return torch.stack(arguments)


def first_weight_as_an_argument(model, x):
    x = F.linear(x, weight := model.blocks[0].layer.weight)
    for block in model.blocks:
        x = block(x, weight)
    return x


def changing_arguments(model, x):
    x, other = x + 1, x - 1
    for block, gain, same in zip(model.blocks, (1, 1, 1.0, 2, 2, 2), (0, 0, 0, 0, 1, 0), strict=True):
        x = block(x, x if same else other, gain)
    return x


def autocast_for_the_last(model, x):
    for block in model.blocks:
        with torch.autocast("cpu", enabled=block is model.blocks[-1]):
            x = block(x)
    return x


def writes_to_one_of_two_views(model, x):
    x = x + 1
    for block in model.blocks:
        whole, part = block(x)
        part += 1
        x = whole * 0.5
    return x


def result_and_a_view(block, x):
    y = block.layer(x)
    return y, y[:, :4]


@pytest.mark.usefixtures("as_a_library")
@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
@pytest.mark.parametrize(
    ("function", "loop", "count"),
    [
        (lambda block, x: block.layer(x), twice_with_arguments_kept, 2 * DEPTH - 1),
        (result_and_a_view, writes_to_one_of_two_views, DEPTH - 1),
        (lambda block, x, y, gain: block.layer(x) * gain + y, changing_arguments, 2),
        (lambda block, x, weight: F.linear(block.layer(x), weight), first_weight_as_an_argument, DEPTH - 2),
        (lambda block, x: block.layer(x) * (block.layer(x).dtype == x.dtype), autocast_for_the_last, DEPTH - 3),
        (writes_to_its_argument, twice_with_arguments_kept, 0),
        (counts_its_calls, twice_with_arguments_kept, 0),
        (keeps_its_result, in_turn, 0),
        (lambda block, x: block.layer(x) * random.random(), in_turn, 0),
        (lambda block, x: block.layer(x).sort().values, in_turn, 0),
        (lambda _block, x: x.t(), twice_with_arguments_kept, 0),
    ],
    ids=[
        *("twice", "views", "arguments", "weight", "autocast"),
        *("write", "state", "escape", "random", "fallback", "view_of_argument"),
    ],
)
def test_what_blocks_do_and_are_given(function, loop, count, repeats):
    plain, model = twins(stack(function, loop))
    x, results = torch.randn(8, 8), []
    for each in (plain, model):
        random.seed(0)
        results.append(each(x))
    assert_close(results[1], results[0])
    assert len(repeats) == count
