"""Checkpoints and LoRAs that are changed after warm-up, and changed back."""

import copy
import gc

import peft
import pytest
import torch
from torch import nn

import headrace
import tiny_models
from changes import Twins, checkpoint, differ, load_lora, lora, small_pipeline
from helpers import assert_close, assert_faithful, assert_native

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def twins(device, inference):
    return Twins(small_pipeline(device))


@pytest.mark.parametrize("assign", [False, True])
def test_checkpoint_needs_no_new_warm_up(twins, assign):
    original, other = copy.deepcopy(twins.plain.unet.state_dict()), checkpoint(twins.plain.unet, 1)
    pictures = []
    for weights in (original, other, original):
        twins.do(lambda pipe, weights=weights: pipe.unet.load_state_dict(copy.deepcopy(weights), assign=assign))
        pictures.append(twins.paint())
    assert differ(*pictures[:2])
    assert torch.equal(pictures[2], pictures[0])
    assert twins.counts() == (1, 1)


def test_new_pipeline_that_shares_the_old_ones_parts(twins, device):
    first = twins.paint()
    unet = small_pipeline(device).unet
    second = Twins(type(twins.ours)(**twins.ours.components | {"unet": unet}, requires_safety_checker=False))
    assert differ(first, second.paint())
    assert torch.equal(twins.paint(), first)
    assert twins.counts() == second.counts() == (1, 1)


def test_no_lora_then_one_then_another_then_none(twins):
    files = [lora(twins.plain, seed, parts=("unet", "text_encoder"), convolutions=True) for seed in (1, 2)]
    pictures = [twins.paint()]
    for weights in files:
        twins.do(load_lora(weights, "style"))
        pictures.append(twins.paint())
        twins.do(lambda pipe: pipe.unload_lora_weights())
    assert differ(*pictures)
    assert torch.equal(twins.paint(), pictures[0])
    captures, plans = twins.counts()
    # Loading leaves marks on the model, so the first state is captured once more.
    assert captures <= 4
    assert plans == twins.counts("text_encoder")[1] == 2


def test_scales_and_several_adapters(twins):
    for name, weights in {"a": lora(twins.plain, 1), "b": lora(twins.plain, 2, rank=2)}.items():
        twins.do(load_lora(weights, name))
    pictures = []
    for weights in ([1.0, 1.0], [0.3, 1.0], [0.3, -0.5]):
        twins.do(lambda pipe, weights=weights: pipe.set_adapters(["a", "b"], weights))
        pictures.append(twins.paint())
    assert twins.counts() == (3, 1)
    # diffusers multiplies this one into each layer before a call, and divides it out after, which can change a bit.
    pictures += [twins.paint(cross_attention_kwargs={"scale": scale}) for scale in (0.7, 0.0)]
    assert twins.counts()[0] <= 7
    assert twins.counts()[1] == 1
    twins.do(lambda pipe: pipe.set_adapters("b"))
    assert differ(*pictures, twins.paint())
    twins.do(lambda pipe: pipe.disable_lora())
    assert_close(twins.paint(), pictures[-1])
    twins.do(lambda pipe: (pipe.enable_lora(), pipe.set_adapters(["a", "b"], [1.0, 1.0])))
    assert torch.equal(twins.paint(), pictures[0])
    twins.do(lambda pipe: pipe.delete_adapters("a"))
    twins.paint()
    assert twins.counts()[1] == 3


@pytest.mark.parametrize("safe", [False, True])
def test_fuse_and_unfuse(twins, safe):
    base = twins.paint()
    twins.do(load_lora(lora(twins.plain, 1), "a"))
    unfused = twins.paint()
    twins.do(lambda pipe: pipe.fuse_lora(lora_scale=0.5, safe_fusing=safe))
    assert differ(base, unfused, twins.paint())
    twins.do(lambda pipe: (pipe.unfuse_lora(), pipe.set_adapters("a", 1.0)))
    assert_close(twins.paint(), unfused)
    # Fused, it is the base model's graph.
    assert twins.counts()[1] == 2


def test_hot_swap_needs_no_capture(twins):
    files = [lora(twins.plain, 1), lora(twins.plain, 2, rank=2)]
    twins.do(lambda pipe: pipe.enable_lora_hotswap(target_rank=8))
    twins.do(load_lora(files[0], "a"))
    pictures = [twins.paint()]
    for weights in reversed(files):
        twins.do(load_lora(weights, "a", hotswap=True))
        pictures.append(twins.paint())
    assert differ(*pictures[:2])
    assert torch.equal(pictures[2], pictures[0])
    assert twins.counts() == (1, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", [{}, {"use_dora": True}, {"use_rslora": True, "lora_bias": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_fidelity_of_pefts_variants(device, dtype, variant):
    unet = small_pipeline(device).unet
    targets = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2", "conv1"]
    unet.add_adapter(peft.LoraConfig(r=8, target_modules=targets, **variant))
    for name, weight in unet.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.1)
    assert_faithful(unet.eval(), tiny_models.denoise, tiny_models.unet_inputs(unet, 8, 8), dtype)
    assert headrace.report(unet).replays == 2


def test_lora_that_does_not_fit_raises_plains_error_and_leaves_the_model_usable(twins):
    before, weights = twins.paint(), lora(twins.plain, 1)
    name = next(iter(weights))
    weights[name] = weights[name][:, :-1]
    errors = []
    for pipe in (twins.plain, twins.ours):
        with pytest.raises(RuntimeError, match="size mismatch") as error:
            load_lora(weights, "bad")(pipe)
        errors.append(str(error.value))
    assert errors[0] == errors[1]
    assert torch.equal(twins.paint(), before)


def test_a_thousand_loads_leave_the_weights_the_result_and_the_memory_as_they_were(device):
    model = headrace.accelerate(nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)).to(device))
    x, weights = torch.randn(16, 8, device=device), copy.deepcopy(model.state_dict())
    first, objects = model(x), []
    for index in range(1000):
        config = peft.LoraConfig(r=2 + 2 * (index % 2), target_modules=["0", "2"], init_lora_weights=False)
        tuner = peft.LoraModel(model, config, "style")
        assert not torch.equal(model(x), first)
        tuner.unload()
        vars(model).pop("peft_config", None)
        if index in (99, 999):
            gc.collect()
            objects.append(len(gc.get_objects()))
    assert torch.equal(model(x), first)
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert objects[1] - objects[0] < 100
    assert headrace.report(model).plans == 3
    assert_native(model)
