"""diffusers' ways of keeping weights off the device, turned on before or after `accelerate`."""

import functools
import gc

import accelerate
import diffusers
import pytest
import torch

import headrace
import tiny_models
from changes import Twins, differ, load_lora, lora, small_pipeline
from headrace import devices
from helpers import assert_close, assert_native, ctrl_c_at

pytestmark = pytest.mark.usefixtures("inference")


def in_groups(**settings):
    return lambda pipe, device: pipe.enable_group_offload(torch.device(device), **settings)


MODES = {
    "model": lambda pipe, device: pipe.enable_model_cpu_offload(device=device),
    "sequential": lambda pipe, device: pipe.enable_sequential_cpu_offload(device=device),
    "blocks": in_groups(offload_type="block_level", num_blocks_per_group=1),
    "leaves": in_groups(offload_type="leaf_level"),
    "streamed": in_groups(offload_type="leaf_level", use_stream=True),
}


@pytest.fixture(autouse=True)
def _offload_to_the_cpu_itself(device, monkeypatch):
    """diffusers looks for a GPU when it renews the hooks, and its sequential offload fails on the device "cpu:0"."""

    def sequential(pipe, device=None):
        pipe.remove_all_hooks()
        for model in (pipe.text_encoder, pipe.unet, pipe.vae):
            accelerate.cpu_offload(model, torch.device("cpu"))

    if device == "cpu":
        pipeline = diffusers.DiffusionPipeline
        whole = functools.partialmethod(pipeline.enable_model_cpu_offload, device="cpu")
        monkeypatch.setattr(pipeline, "enable_model_cpu_offload", whole)
        monkeypatch.setattr(pipeline, "enable_sequential_cpu_offload", sequential)


def weight_bytes_on_the_gpu(pipe):
    return sum(
        it.nbytes for model in (pipe.unet, pipe.vae, pipe.text_encoder) for it in model.parameters() if it.is_cuda
    )


@pytest.mark.parametrize("accelerate_first", [True, False], ids=["after", "before"])
@pytest.mark.parametrize("mode", MODES)
def test_offload_with_a_lora_switched_under_it(device, mode, accelerate_first):
    if mode == "streamed" and device == "cpu":
        pytest.skip("only a GPU has streams")
    twins = Twins(small_pipeline(device), accelerate=accelerate_first, num_inference_steps=2)
    files = [lora(twins.plain, seed) for seed in (1, 2)]
    if accelerate_first:
        twins.paint()
    twins.do(lambda pipe: MODES[mode](pipe.to("cpu"), device))
    if not accelerate_first:
        headrace.accelerate(twins.ours)
    twins.paint()
    base, (captures, plans) = twins.paint(), twins.counts()
    calls = headrace.report(twins.ours).calls
    assert torch.equal(twins.paint(), base)
    # The hooks are renewed after each picture, and the engine still runs every call.
    assert headrace.report(twins.ours).calls == calls + 5
    assert twins.counts()[1] == plans
    if mode == "model":
        assert twins.counts()[0] == captures
    pictures = [base]
    for weights in files:
        twins.do(load_lora(weights, "a"))
        pictures.append(twins.paint())
        assert weight_bytes_on_the_gpu(twins.ours) == weight_bytes_on_the_gpu(twins.plain)
        twins.do(lambda pipe: pipe.unload_lora_weights())
    assert differ(*pictures)
    assert_close(twins.paint(), base)
    assert torch.equal(*(tiny_models.paint(it) for it in (headrace.restore(twins.ours), twins.plain)))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("mode", ["sequential", "blocks", "leaves"])
@pytest.mark.parametrize("device", ["cpu"])
def test_picture_after_ctrl_c_under_offload_is_the_undisturbed_one(device, mode):
    twins = Twins(small_pipeline(device), num_inference_steps=1)
    twins.do(lambda pipe: MODES[mode](pipe, device))
    expected = twins.paint()
    with ctrl_c_at(None) as moments:
        tiny_models.paint(twins.ours, num_inference_steps=1)
    # In the text encoder, the UNet and the VAE.
    for share in (0.03, 0.3, 0.5, 0.7, 0.9):
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(int(share * len(moments))):
            tiny_models.paint(twins.ours, num_inference_steps=1)
        assert torch.equal(twins.paint(), expected)


def test_removing_the_hooks_leaves_the_pipeline_accelerated_and_its_copies_plain(device):
    twins = Twins(small_pipeline("cpu"), accelerate=False)
    twins.do(lambda pipe: pipe.enable_model_cpu_offload(device=device))
    headrace.accelerate(headrace.accelerate(twins.ours))
    first = twins.paint()
    twins.do(lambda pipe: (pipe.remove_all_hooks(), pipe.to(device)))
    assert torch.equal(twins.paint(), first)
    assert headrace.report(twins.ours.unet).calls == 8
    assert twins.counts()[1] == 1
    assert_close(tiny_models.paint(Twins(twins.ours, accelerate=False).plain), first)
    assert headrace.report(twins.ours.unet).calls == 8


def test_model_that_leaves_a_device_frees_its_working_memory_there_and_keeps_its_plan(device):
    model = headrace.accelerate(torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.Linear(256, 2)).to(device))
    x, weights = torch.randn(100_000, 8, device=device), model.state_dict()
    engine_device = devices.open_device(x.device)
    gc.collect()
    arena_bytes = engine_device.arena_bytes()
    expected = [model(x) for _ in range(3)][-1]
    assert engine_device.arena_bytes() >= 100_000 * 256 * 4 > arena_bytes
    torch.nn.Sequential(model).to("cpu" if device == "cuda" else "meta")
    assert engine_device.arena_bytes() <= arena_bytes
    model.load_state_dict(weights, assign=True)
    assert all(torch.equal(model(x), expected) for _ in range(3))
    assert (headrace.report(model).captures, headrace.report(model).plans) == (1, 1)
    assert_native(model)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_weights_fetched_into_one_buffer_on_a_second_stream_are_read_before_the_next_arrive(device):
    class Streamed(torch.nn.Module):
        def forward(self, x, weights):
            home, buffer = torch.cuda.current_stream(), torch.zeros(64, 64).cuda()
            for weight in weights:
                side.wait_stream(home)
                with torch.cuda.stream(side):
                    buffer.copy_(weight, non_blocking=True)
                home.wait_stream(side)
                torch.cuda._sleep(2_000_000)
                x = torch.nn.functional.linear(x, buffer).tanh()
            return x

    side, x = torch.cuda.Stream(), torch.randn(16, 64, device="cuda")
    weights = [(torch.randn(64, 64) / 8).pin_memory() for _ in range(6)]
    model = headrace.accelerate(Streamed())
    for _ in range(3):
        assert_close(model(x, weights), Streamed()(x, weights))
    assert_native(model)
