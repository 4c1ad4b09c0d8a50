"""Ctrl-C, a host's Cancel, step callbacks and threads."""

import concurrent.futures
import contextlib
import copy
import random
import signal
import sys

import pytest
import torch
from torch import nn

import headrace
import tiny_models
from changes import Twins, differ, load_lora, lora, small_pipeline
from headrace import _core
from helpers import Lambda, assert_close, assert_native, ctrl_c_at, twins

pytestmark = pytest.mark.usefixtures("inference")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::headrace.HeadraceWarning")
@pytest.mark.parametrize("warm", [False, True], ids=["capture", "replay"])
def test_ctrl_c_at_any_moment_leaves_the_model_right(device, warm):
    plain, model = twins(Lambda(lambda m, x: m.layer(x).relu().sort().values[1:] + 1, layer=nn.Linear(8, 8)).to(device))
    x = torch.randn(4, 8, device=device)
    expected = plain(x)

    def interrupted(moment):
        warm or headrace.refresh(model)
        with contextlib.suppress(KeyboardInterrupt), ctrl_c_at(moment) as seen:
            model(x)
        return len(seen)

    model(x)
    moments = interrupted(None)
    assert moments > 50
    for moment in range(1, moments + 1):
        interrupted(moment)
        calls = headrace.report(model).calls
        assert_close(model(x), expected)
        assert headrace.report(model).calls == calls + 1
        assert type(x + 1) is torch.Tensor
        assert not torch.is_grad_enabled()
        assert not torch.is_inference_mode_enabled()


def test_interruption_that_the_model_swallows_is_not_replayed(device):
    def forward(_, x):
        with contextlib.suppress(BaseException):
            x = x + 1
        return x * 2

    def interrupt_the_rule(frame, event, _argument):
        if event == "call" and frame.f_code.co_name == "_add_or_subtract":
            raise KeyboardInterrupt

    model, x = headrace.accelerate(Lambda(forward)), torch.ones(2, device=device)
    sys.setprofile(interrupt_the_rule)
    try:
        assert model(x)[0] == 2
    finally:
        sys.setprofile(None)
    assert model(x)[0] == 4


@pytest.mark.parametrize("offload", [False, True])
def test_real_signals_during_warm_up_and_after(device, offload):
    pair = Twins(small_pipeline(device))
    if offload:
        pair.do(lambda pipe: pipe.enable_model_cpu_offload(device=device))
    delays, interruptions = random.Random(0), 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(12):
            headrace.refresh(pair.ours)
            with contextlib.suppress(KeyboardInterrupt):
                interruptions += 1
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(0.001, 0.1))
                tiny_models.paint(pair.ours, num_inference_steps=100)
                signal.setitimer(signal.ITIMER_REAL, 0)
                interruptions -= 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert interruptions > 0
    pair.paint()


def test_ctrl_c_part_way_through_a_conversion_leaves_no_weight_behind(device):
    plain, model = twins(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).double())

    def interrupt_once(_function):
        del model[1]._apply
        raise KeyboardInterrupt

    model[1]._apply = interrupt_once
    with pytest.raises(KeyboardInterrupt):
        model.to(device, torch.float32)
    assert {(weight.device.type, weight.dtype) for weight in model.parameters()} == {(device, torch.float32)}
    x = torch.randn(4, 8, device=device, dtype=torch.float32)
    assert_close(model(x), plain.to(device, torch.float32)(x))


def test_hosts_cancel_stops_a_long_replay_on_the_cpu():
    class Cancelled(BaseException):
        pass

    def cancel():
        raise Cancelled

    def forward(_, x):
        for _ in range(400):
            x = (x @ x).tanh()
        return x

    model, x = headrace.accelerate(Lambda(forward)), torch.randn(384, 384)
    expected = model(x)
    token = _core.cancel_check.set(cancel)
    try:
        with pytest.raises(Cancelled):
            model(x)
    finally:
        _core.cancel_check.reset(token)
    assert torch.equal(model(x), expected)


def test_step_callbacks_that_change_the_pipeline_or_stop_it(device):
    pair = Twins(small_pipeline(device))
    pair.do(load_lora(lora(pair.plain, 1), "a"))

    def meddle(pipe, index, _time, tensors):
        pipe.set_adapters("a", 1 - index / 4)
        if index == 1:
            pipe._guidance_scale = 0.0
            tensors["prompt_embeds"] = tensors["prompt_embeds"][1:]
        pipe._interrupt = index == 3
        return tensors | {"latents": tensors["latents"].mul_(0.9)}

    def paint(pipe):
        pipe.set_adapters("a", 1.0)
        tensors = ["latents", "prompt_embeds"]
        return tiny_models.paint(
            pipe, num_inference_steps=6, callback_on_step_end=meddle, callback_on_step_end_tensor_inputs=tensors
        )

    before, meddled = pair.paint(), paint(pair.ours)
    assert_close(meddled, paint(pair.plain))
    assert differ(before, meddled)
    assert pair.counts()[1] == 2
    assert_native(pair.ours)


def test_threads_ask_for_pictures_at_once_at_new_sizes(device):
    pair = Twins(small_pipeline(device))
    requests = [((32 + 8 * (seed % 5), 32), seed) for seed in range(12)]
    # A fast tokenizer cannot be shared, and a scheduler has state.
    own = [copy.deepcopy({"scheduler": pair.ours.scheduler, "tokenizer": pair.ours.tokenizer}) for _ in requests]

    def serve(request, parts):
        pipe = type(pair.ours)(**pair.ours.components | parts, requires_safety_checker=False)
        pipe.set_progress_bar_config(disable=True)
        return tiny_models.paint(pipe, *request)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        pictures = list(pool.map(serve, requests, own))
    assert_close(pictures, [tiny_models.paint(pair.plain, *request) for request in requests])
    assert pair.counts()[1] == 5
    assert_native(pair.ours)
