"""Time and memory of a training step."""

import copy
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import headrace
from headrace.bench.experiments import Call, Measurements, graphed, median_ms
from headrace.bench.fidelity import require_native
from headrace.bench.training.gradients import gradients_of
from headrace.bench.training.workloads import FineTuning, GradientReference, Trainer
from headrace.bench.workloads import Inputs, Size
from headrace.measure import PeakMemory, timed

# In turns, since the sides share PyTorch's allocator, and a CUDA graph is recorded once its addresses recur.
_WARM_UP_STEPS = 4


def _with_memory_efficient_attention(call: Call) -> Tensor:
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return call()


def _checked_twins(workload: FineTuning, batch: Inputs, device: torch.device) -> tuple[Trainer, Trainer, float]:
    plain_model = workload.build(device)
    model = headrace.accelerate(copy.deepcopy(plain_model), device=str(device))
    error = GradientReference(workload, plain_model, batch).check(workload.gradients(model, batch))
    require_native(model)
    return Trainer(workload, plain_model, device), Trainer(workload, model, device), error


def steady_step(workload: FineTuning, count: int, repeats: int, device: torch.device) -> Measurements:
    """Plain and Headrace; on a GPU also plain with xformers' attention kernel, and plain as one CUDA graph."""
    batch = workload.batch(count, device)
    plain, ours, error = _checked_twins(workload, batch, device)
    calls: dict[str, Call] = {"plain": partial(plain.step, batch), "headrace": partial(ours.step, batch)}
    calls["plain"]()  # Makes the optimizer's state, which a CUDA graph must find there.
    if device.type == "cuda":
        calls["efficient"] = partial(_with_memory_efficient_attention, calls["plain"])
        calls["graphed"] = graphed(calls["plain"])
    median_ms(calls, _WARM_UP_STEPS, device)
    measured = median_ms(calls, repeats, device)
    for trainer in (plain, ours):
        trainer.require_no_skipped_step()
    return measured | {"gradient_error": error}


def compiled_step(workload: FineTuning, count: int, repeats: int, device: torch.device) -> Measurements:
    batch = workload.batch(count, device)
    plain, ours, error = _checked_twins(workload, batch, device)
    plain.model = cast(nn.Module, torch.compile(plain.model, mode="reduce-overhead"))
    calls = {"compiled": partial(plain.step, batch), "headrace": partial(ours.step, batch)}
    measured = {"compile_s": timed(calls["compiled"], device)[1], "gradient_error": error}
    median_ms(calls, _WARM_UP_STEPS, device)
    return measured | median_ms(calls, repeats, device)


def activation_memory(workload: FineTuning, count: int, part: float, device: torch.device) -> Measurements:
    """The peak above weights and gradients: plain's, ours, and ours under a budget of this part of plain's."""
    batch, plain_model = workload.batch(count, device), workload.build(device)
    reference = GradientReference(workload, plain_model, batch)

    def peak_bytes(model: nn.Module) -> int:
        workload.backward(model, batch)  # So that the gradients are there already.
        with PeakMemory(device, arena=model is not plain_model) as memory:
            workload.backward(model, batch)
        model.zero_grad()
        return memory.bytes

    plain_bytes = peak_bytes(plain_model)
    weight_bytes = sum(it.nbytes for it in plain_model.parameters() if it.is_cuda)
    budgets = {"headrace": None, "capped": weight_bytes + int(part * plain_bytes)}
    measured, calls = {"plain_mib": plain_bytes / 2**20, "gradient_error": 0.0}, {}
    for side, budget in budgets.items():
        model = headrace.accelerate(copy.deepcopy(plain_model), device=str(device), memory_budget=budget)
        measured["gradient_error"] = max(measured["gradient_error"], reference.check(workload.gradients(model, batch)))
        require_native(model)
        measured[f"{side}_mib"] = peak_bytes(model) / 2**20
        calls[side] = partial(Trainer(workload, model, device).step, batch)
    median_ms(calls, _WARM_UP_STEPS, device)
    return measured | median_ms(calls, 7, device)


def first_steps(workload: FineTuning, count: int, bucket: Size, device: torch.device) -> Measurements:
    """From `accelerate` to the end of the first step, and then the first step at another size."""
    model = workload.build(device)
    trainer, batch = Trainer(workload, model, device), workload.batch(count, device)
    first_s = timed(lambda: (headrace.accelerate(model, device=str(device)), trainer.step(batch)), device)[1]
    for _ in range(_WARM_UP_STEPS):
        trainer.step(batch)
    batch = workload.batch(count, device, bucket)
    bucket_s = timed(partial(trainer.step, batch), device)[1]

    workload.backward(model, batch)
    ours = gradients_of(model)
    require_native(model)
    error = GradientReference(workload, headrace.restore(model), batch).check(ours)
    return {"first_s": first_s, "bucket_s": bucket_s, "gradient_error": error}
