"""accelerate, restore, refresh and report."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from headrace import devices, hosts
from headrace.attachment import Attachment, attachment_of
from headrace.capture.region import ORDINARY_TYPES
from headrace.errors import UsageError
from headrace.programs import Policy
from headrace.reporting import Report
from headrace.runner import Runner, home_device
from headrace.sizes import parse_bytes

T = TypeVar("T")


def accelerate(
    target: T,
    /,
    *,
    device: torch.device | str | None = None,
    memory_budget: int | str | None = None,
    replay: bool = True,
) -> T:
    """Makes a diffusers pipeline or any `nn.Module` run on the engine. Works in place, and returns its argument.

    Args:
        target: The pipeline or module. If it is accelerated already, it takes the new settings.
        device: "cpu", "cuda" or "cuda:N"; the weights are moved there. By default each call runs where they are.
        memory_budget: Bytes, or text such as "6GiB". A call that needs more raises OutOfMemoryError before it starts.
            On a GPU the model's weights count; on the CPU only working memory does.
        replay: False runs the model's Python on every call, for models that read or write global variables.
    """
    models = hosts.models_of(target)
    budget_bytes = None if memory_budget is None else parse_bytes(memory_budget)
    if device is not None:
        movable: Any = target
        movable.to(devices.require_device(device))
    for model in models.values():
        # TorchScript runs where capture cannot see it.
        if isinstance(model, torch.jit.ScriptModule):
            continue
        _align_weights(model)
        policy = Policy(budget_bytes, guards_overflow=hosts.is_autoencoder(model))
        history = Report()
        # Attached afresh, since a host may have replaced the methods in the meantime.
        if attachment := attachment_of(model):
            history = attachment.runner.report if attachment.runner else history
            attachment.remove()
        runner = Runner(model, policy, replay, history)
        runner.programs_on(home_device(model))
        Attachment(model, hosts.entry_points(model), runner)
    return target


def _align_weights(model: torch.nn.Module) -> None:
    """Weights mapped from an older safetensors file can start at any byte. Kernels need whole elements."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in ORDINARY_TYPES and tensor.layout == torch.strided and tensor.data_ptr() % tensor.itemsize:
            tensor.data = tensor.data.clone()


def runners_of(target: object) -> dict[str, Runner]:
    attachments = {name: attachment_of(module) for name, module in hosts.modules_of(target)}
    return {name: it.runner for name, it in attachments.items() if it is not None and it.runner is not None}


def restore(target: T, /) -> T:
    """Makes the target plain again, and frees what the engine held for it. The weights keep their bits throughout."""
    for _, module in hosts.modules_of(target):
        if attachment := attachment_of(module):
            attachment.remove()
    return target


def refresh(target: T, /) -> T:
    """Forgets every capture and plan. Needed only after a change that Headrace cannot see: to a global variable."""
    for runner in runners_of(target).values():
        runner.forget()
    return target


def report(target: object, /) -> Report:
    """What the engine has done for the target so far. Prints as a table."""
    runners = runners_of(target)
    if not runners:
        raise UsageError(f"This {type(target).__name__} is not accelerated. Call headrace.accelerate on it first.")
    return Report.total({name: runner.report for name, runner in runners.items()})


@contextlib.contextmanager
def plain(target: object, /) -> Iterator[None]:
    """Runs the target in PyTorch for a while, on all threads, and keeps its plans."""
    runners = runners_of(target).values()
    for runner in runners:
        runner.paused += 1
    try:
        yield
    finally:
        for runner in runners:
            runner.paused -= 1
