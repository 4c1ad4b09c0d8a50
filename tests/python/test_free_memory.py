"""Models with no budget, on a device that has too little free."""

import contextlib
import copy
import gc
import re
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

import headrace
from headrace import devices
from headrace.attachment import attachment_of
from headrace.bench.card import card_with_only
from helpers import assert_close, assert_native, twins
from stacks import GPU, MIB, Pipeline, needs_the_card_alone, rows, stack

pytestmark = pytest.mark.usefixtures("inference")


def on_a_card_to_itself(test):
    return pytest.mark.gpu(needs_the_card_alone(test))


@pytest.fixture(autouse=True)
def without_earlier_models():
    gc.collect()


def wide():
    """Takes 16 KiB for each row between its layers."""
    return nn.Sequential(nn.Linear(8, 4096), nn.LayerNorm(4096), nn.Linear(4096, 8))


@contextlib.contextmanager
def process_with_only(free_bytes):
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    used_kib = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used_kib * 1024 + free_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_the_card_alone])])
def test_call_is_split_while_memory_is_short_and_whole_again_afterwards(device):
    plain, model = twins(wide().to(device))
    x = torch.randn(32768, 8, device=device)
    model(x[:64])
    with card_with_only(256 * MIB, GPU) if device == "cuda" else process_with_only(256 * MIB):
        results = [model(x), model(x)]
    assert_close(results[0][::61], plain(x[::61]))
    assert torch.equal(*results)
    assert (split_ops := headrace.report(model).split_ops) > 0
    assert_close(model(x), results[0])
    assert headrace.report(model).split_ops == split_ops


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_the_card_alone])])
def test_idle_arena_goes_to_pytorch_when_that_runs_out(device):
    model, x = headrace.accelerate(wide().to(device)), torch.randn(16384, 8, device=device)
    expected = model(x)
    arena_bytes = devices.open_device(x.device).arena_bytes
    assert arena_bytes() >= 256 * MIB
    with card_with_only(64 * MIB, GPU) if device == "cuda" else process_with_only(64 * MIB):
        tensor = torch.empty(200 * MIB, dtype=torch.uint8, device=device)
        assert arena_bytes() == 0
        del tensor
        with pytest.raises(RuntimeError, match="memory"):
            torch.empty(1024 * MIB, dtype=torch.uint8, device=device)
    assert torch.equal(model(x), expected)


@on_a_card_to_itself
def test_weights_stay_pytorchs_while_there_is_room():
    model = headrace.accelerate(stack(8), device="cuda")
    for _ in range(2):
        model(rows())
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())


@on_a_card_to_itself
def test_pipeline_left_on_the_cpu_runs_on_a_card_smaller_than_it():
    pipe = Pipeline(small=stack(32), large=stack(96))
    x = rows()
    expected = {name: copy.deepcopy(model).cuda()(x) for name, model in pipe.components.items()}
    with card_with_only(300 * MIB, GPU):
        headrace.accelerate(pipe, device="cuda")
        results = [{name: model(x) for name, model in pipe.components.items()} for _ in range(3)]
        # And PyTorch gets the memory of idle weights. What it then keeps cached must not make a model stream.
        torch.empty(180 * MIB, dtype=torch.uint8, device="cuda")
        results.append({name: model(x) for name, model in pipe.components.items()})
    for result in results:
        assert_close(result, expected)
    assert_native(pipe)
    report = headrace.report(pipe)
    assert report.captures == 2
    assert report.models["small"].streamed_bytes == 0 < report.models["large"].streamed_bytes


@on_a_card_to_itself
def test_idle_model_gives_way_once_another_program_has_taken_the_card():
    idle, busy = headrace.accelerate(stack(128).cuda()), headrace.accelerate(wide().cuda())
    x, many = rows(), torch.randn(32768, 8, device="cuda")
    before = idle(x)
    with card_with_only(300 * MIB, GPU):
        result = busy(many)
        assert headrace.report(idle).host_weight_bytes > 0
        assert torch.equal(idle(x), before)
    assert (headrace.report(busy).split_ops, headrace.report(idle).captures) == (0, 1)
    assert_close(result, headrace.restore(busy)(many))


@on_a_card_to_itself
def test_model_on_a_card_that_has_filled_up_streams_its_own_weights_at_a_new_size():
    plain, model = twins(stack(128).cuda())
    x = rows(8192)
    expected = plain(x).cpu()
    model(x[:16])
    with card_with_only(64 * MIB, GPU):
        result = model(x)
    assert_close(result, expected)
    assert headrace.report(model).streamed_bytes > 0


@on_a_card_to_itself
def test_weights_of_a_cramped_model_move_at_its_next_call_of_the_same_size():
    plain, model = twins(stack(32).cuda())
    x = rows(32768)  # 128 MiB, as are the result, each value between, and the weights.
    expected = plain(x).cpu()
    model(x)
    attachment_of(model).runner.release()
    with card_with_only(240 * MIB, GPU):
        for _ in range(3):
            assert_close(model(x).cpu(), expected)
    assert not any(weight.untyped_storage().resizable() for weight in model.parameters())
