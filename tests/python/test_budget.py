"""A budget that several models share, and weights that move between the GPU and the host to keep it."""

import copy
import gc
import io
import os
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import headrace
import tiny_models
import tiny_wan
from headrace import devices
from headrace.attachment import attachment_of
from headrace.bench.card import card_with_only
from headrace.measure import relative_error
from helpers import Lambda, assert_close, assert_native
from stacks import GPU, MIB, WIDTH, Pipeline, needs_the_card_alone, rows, stack

pytestmark = pytest.mark.usefixtures("inference")


def on_budget(model, budget_mib):
    """A plain copy on the GPU, and the model loaded from the CPU under a budget."""
    return copy.deepcopy(model).cuda(), headrace.accelerate(model, device="cuda", memory_budget=budget_mib * MIB)


def free_bytes():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def test_arena_that_another_model_grew_shrinks_to_the_budget(device):
    large = headrace.accelerate(stack(2).to(device))
    small = headrace.accelerate(stack(2).to(device), memory_budget="24MiB")
    x = torch.randn(8192, WIDTH, device=device)
    arena_bytes = devices.open_device(x.device).arena_bytes
    first = large(x)
    assert arena_bytes() > 24 * MIB
    small(x[:4])
    assert arena_bytes() <= 24 * MIB
    assert torch.equal(large(x), first)


def test_pipeline_keeps_one_budget_and_paints_the_same(device):
    expected = tiny_models.paint(tiny_models.pipeline().to(device))
    torch.manual_seed(0)
    pipe = headrace.accelerate(tiny_models.pipeline(), device=device, memory_budget="64MiB")
    assert relative_error(tiny_models.paint(pipe), expected) < 1e-3  # Four steps and a decode, each within 1e-4.
    assert 0 < headrace.report(pipe).peak_bytes <= 64 * MIB


@pytest.mark.filterwarnings("ignore:.*PyTorch runs")
@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("made_by_pytorch", [True, False])
def test_tensor_that_waits_across_fallback_ops_leaves_less_for_the_plans_between(device, made_by_pytorch, replay):
    def forward(self, x):
        skip = self.spread(x)
        skip = torch.special.bessel_j0(skip) if made_by_pytorch else skip
        x = torch.special.bessel_j0(self.wide(torch.special.bessel_j0(x)))
        return x + self.gather(skip)

    wide = nn.Sequential(nn.Linear(8, 512), nn.LayerNorm(512), nn.Linear(512, 8))
    model = Lambda(forward, spread=nn.Linear(8, 384), wide=wide, gather=nn.Linear(384, 8)).to(device)
    x = torch.randn(4096, 8, device=device)  # The skip takes 6 MiB, and the wide layers 8 MiB when whole.
    expected = model(x)
    headrace.accelerate(model, memory_budget="10MiB", replay=replay)
    for _ in range(2):
        split_ops = headrace.report(model).split_ops
        assert_close(model(x), expected)
        assert headrace.report(model).split_ops > split_ops
    assert 6 * MIB < headrace.report(model).peak_bytes <= 10 * MIB


@pytest.mark.gpu
def test_weights_that_do_not_fit_are_streamed_under_cuda_graphs():
    plain, model = on_budget(stack(32), 120)
    x = rows()
    results = [model(x) for _ in range(4)]
    assert_close(results[0], plain(x))
    assert all(torch.equal(result, results[0]) for result in results)
    assert_native(model)
    report = headrace.report(model)
    assert report.peak_bytes <= 120 * MIB
    assert report.streamed_bytes >= 4 * 8 * MIB
    assert report.graph_launches == 3
    assert report.captures == 1
    assert "on the host" in repr(report)


@pytest.mark.gpu
@needs_the_card_alone
def test_driver_sees_no_more_than_the_budget_when_loaded_and_after_calls():
    x = rows()
    warm_up = headrace.accelerate(stack(8).cuda())
    for _ in range(3):
        warm_up(x)  # The kernels' code is outside the budget.
    del warm_up
    before = free_bytes()
    model = headrace.accelerate(stack(96), device="cuda", memory_budget="256MiB")
    assert 128 * MIB < before - free_bytes() <= 256 * MIB
    for _ in range(3):
        model(x)
    assert before - free_bytes() <= 256 * MIB
    del model
    assert before - free_bytes() <= 16 * MIB


@pytest.mark.gpu
def test_models_give_way_to_each_other_with_no_new_capture_and_bounded_host_memory():
    pipe = Pipeline(first=stack(12), second=stack(12))
    plain = copy.deepcopy(pipe)
    plain.to("cuda")
    headrace.accelerate(pipe, device="cuda", memory_budget="72MiB")
    x = rows()
    pinned = []
    for _ in range(10):
        for name, model in pipe.components.items():
            addresses = [weight.data_ptr() for weight in model.parameters()]
            assert_close(model(x), plain.components[name](x))
            assert headrace.report(model).host_weight_bytes == 0
            assert [weight.data_ptr() for weight in model.parameters()] == addresses
        pinned.append(headrace.report(pipe).pinned_bytes)
    report = headrace.report(pipe)
    assert (report.captures, report.plans, report.streamed_bytes) == (2, 2, 0)
    assert report.graph_launches == 18
    assert report.peak_bytes <= 72 * MIB
    assert 0 < pinned[1] == pinned[-1] <= report.device_weight_bytes + report.host_weight_bytes


@pytest.mark.gpu
def test_edits_reach_weights_wherever_they_are():
    plain, model = on_budget(stack(16), 40)
    x = rows()
    for _ in range(3):
        model(x)
    for twin in (plain, model):
        for weight in twin.parameters():
            weight.data.mul_(1.25)
    assert_close(model(x), plain(x))
    other = stack(16)
    model.load_state_dict(other.state_dict())
    assert_close(model(x), other.cuda()(x))
    assert headrace.report(model).captures == 1


@pytest.mark.gpu
def test_model_still_saves_copies_and_restores_bit_for_bit():
    plain, model = on_budget(stack(16), 40)
    x = rows()
    model(x)
    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    states = [
        torch.load(io.BytesIO(saved.getvalue())),
        safetensors.torch.load(safetensors.torch.save(model.state_dict())),
        copy.deepcopy(model).state_dict(),
        model.state_dict(),
    ]
    assert len({weight.untyped_storage().data_ptr() for weight in model.parameters()}) == 64
    headrace.restore(model)
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())
    for state in (*states, model.state_dict()):
        assert all(torch.equal(state[name].cuda(), value) for name, value in plain.state_dict().items())
    assert torch.equal(model(x), plain(x))


@pytest.mark.gpu
def test_weights_replaced_by_to_come_back_under_the_budget():
    plain, model = on_budget(stack(16), 40)
    x = rows()
    model(x)
    assert_close(model.cpu()(x.cpu()), plain(x))
    assert headrace.report(model).pinned_bytes == 0
    assert_close(model.cuda()(x), plain(x))
    report = headrace.report(model)
    assert report.host_weight_bytes > 0
    assert report.peak_bytes <= 40 * MIB


@pytest.mark.gpu
def test_table_larger_than_the_budget_is_read_where_it_lies():
    plain, model = on_budget(nn.Sequential(nn.Embedding(32768, WIDTH), stack(2)), 32)
    tokens = torch.randint(32768, (77,), device="cuda")
    assert_close(model(tokens), plain(tokens))
    assert headrace.report(model).streamed_bytes == 0


@pytest.mark.gpu
def test_pytorch_can_use_weights_that_are_on_the_host():
    def forward(self, x):
        return self.after(torch.cumprod(self.before(x) * 0 + 1, 0) @ torch.triu(self.before[0].weight).contiguous())

    plain, model = on_budget(Lambda(forward, before=stack(8), after=stack(8)), 48)
    x = rows()
    for _ in range(3):
        assert_close(model(x), plain(x))
    assert headrace.report(model).peak_bytes <= 48 * MIB


@pytest.mark.gpu
def test_budget_too_small_for_one_layer_names_the_least_that_does():
    plain, model = on_budget(stack(4), 3)
    x = rows()
    with pytest.raises(torch.OutOfMemoryError, match=r"memory_budget is 3\.00 MiB") as error:
        model(x)
    least = int(re.search(r"\((\d+) bytes\)", str(error.value))[1])
    assert_close(headrace.accelerate(model, memory_budget=least)(x), plain(x))


@pytest.mark.gpu
@needs_the_card_alone
def test_memory_that_another_program_took_is_done_without():
    plain, model = on_budget(stack(64), 1024)
    x = rows()
    expected = plain(x)
    model.cpu()
    with card_with_only(200 * MIB, GPU):
        result = headrace.accelerate(model, device="cuda", memory_budget="1GiB")(x)
    assert_close(result, expected)
    assert headrace.report(model).streamed_bytes > 0


@pytest.mark.gpu
def test_frame_cache_waits_on_the_host_and_gives_the_same_frames():
    vae, latents = tiny_wan.vae().cuda(), torch.randn(1, tiny_wan.LATENTS, 5, 24, 24, device="cuda")
    expected = vae.decode(latents).sample
    headrace.accelerate(vae).decode(latents)
    budget = int(0.45 * headrace.report(vae).peak_bytes)
    headrace.accelerate(headrace.restore(vae), memory_budget=budget)
    results = [vae.decode(latents).sample for _ in range(3)]
    assert_close(results[0], expected)
    assert all(torch.equal(result, results[0]) for result in results)
    report = headrace.report(vae)
    assert report.peak_bytes <= budget
    assert 0 < report.host_activation_bytes <= report.offloaded_bytes
    assert report.graph_launches == 2
    assert "activations were kept on the host" in repr(report)


@pytest.mark.gpu
def test_picture_whose_activations_are_each_larger_than_the_budget():
    def forward(self, x):
        x = first = self.spread(x)
        for layer in self.layers:
            x = layer(x)
        return self.gather(x + first)

    # Too many ops for a split to compute the first one's result again for the last.
    layers = nn.ModuleList(nn.Sequential(nn.GroupNorm(8, 64), nn.Conv2d(64, 64, 3, padding=1)) for _ in range(40))
    parts = {"spread": nn.Conv2d(1, 64, 1), "layers": layers, "gather": nn.Conv2d(64, 1, 1)}
    plain, model = on_budget(Lambda(forward, **parts), 32)
    x = torch.randn(1, 1, 1024, 256, device="cuda")  # 64 MiB between the layers.
    assert_close(model(x), plain(x))
    report = headrace.report(model)
    assert report.peak_bytes <= 32 * MIB <= report.host_activation_bytes


@pytest.mark.gpu
def test_weights_stream_from_pinned_memory_where_pages_cannot_be_mapped():
    test = f"{__file__}::test_weights_that_do_not_fit_are_streamed_under_cuda_graphs"
    command = [sys.executable, "-m", "pytest", "-q", test]
    process = subprocess.run(command, env=os.environ | {"HEADRACE_FORCE_SM80": "1"}, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


@pytest.mark.gpu
def test_replaced_weights_do_not_move_under_another_call():
    plain, model = on_budget(stack(16), 128)
    x = rows()
    model.cpu().cuda()
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with attachment_of(model).runner.tenancy:  # As a call on another thread would.
        assert_close(model(x), plain(x))
        assert [weight.data_ptr() for weight in model.parameters()] == addresses
    assert_close(model(x), plain(x))
    assert not any(weight.untyped_storage().resizable() for weight in model.parameters())
