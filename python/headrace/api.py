"""accelerate, restore, refresh and report."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch

from headrace import compile_backend, devices, hosts, obstacles, spill
from headrace.attachment import Attachment, attachment_of
from headrace.budget import WHAT_IS_FREE, Budget, Tenancy
from headrace.capture.recorder import ORDINARY_TYPES
from headrace.errors import HeadraceWarning, UsageError
from headrace.gradients.timeline import TIMELINE
from headrace.programs import NO_FP8_NOTE, Policy
from headrace.rehearsal import Rehearsal, denoisers_of
from headrace.reporting import Report
from headrace.runner import Runner
from headrace.sizes import parse_bytes
from headrace.stand_ins import StandIns

T = TypeVar("T")


def accelerate(
    target: T,
    /,
    *,
    device: torch.device | str | None = None,
    memory_budget: int | str | None = None,
    replay: bool = True,
    precision: Literal["fp8"] | None = None,
) -> T:
    """Makes a diffusers pipeline or any `nn.Module` run on the engine. Works in place, and returns its argument.

    Args:
        target: The pipeline or module, or a list of them. If it is accelerated already, it takes the new settings,
            and the defaults for those left out.
        device: "cpu", "cuda" or "cuda:N"; the weights are moved there. By default each call runs where they are.
            With "vulkan" or "vulkan:N" they stay, and that device works on copies; see docs/devices.md.
        memory_budget: Bytes, or text such as "6GiB", for all the target's models together. On a GPU their weights
            count, and wait on the host when they do not fit; on the CPU only working memory does. A call that cannot
            be made to fit raises OutOfMemoryError before it starts. By default, calls fit into what is free.
        replay: False runs the model's Python on every call, for models that read or write global variables.
        precision: "fp8" rounds the operands of large 16-bit products and attention to 8 bits at inference, in every
            model but a VAE. It is faster and less accurate, and `check` tells by how much; see docs/fp8.md.
    """
    if precision not in (None, "fp8"):
        raise UsageError(f'There is no precision {precision!r}. Pass "fp8", or None to keep the model\'s own.')
    if reason := obstacle_for(target):
        StandIns(reason).accelerate(target, device=device)
        return target
    models = [model for name, model in hosts.models_of(target).items() if _can_be_captured(name, model)]
    budget = WHAT_IS_FREE if memory_budget is None else Budget(parse_bytes(memory_budget))
    destination = None if device is None else devices.require_device(device)
    vulkan = None
    if destination is not None and destination.type == "vulkan":
        vulkan, destination = destination, None
    if vulkan or (destination and devices.is_foreign(destination)):
        tenancies = {model: Tenancy(budget, model) for model in models}
    else:
        tenancies = budget.admit(models, destination)
    if destination is not None:
        movables: Any = target if isinstance(target, list | tuple) else [target]
        for movable in movables:
            movable.to(destination)
    for model in models:
        _release_weights(model)
        _align_weights(model)
        is_vae = hosts.is_autoencoder(model)
        policy = Policy(tenancies.get(model), is_vae, vulkan, allows_fp8=precision == "fp8" and not is_vae)
        history = Report()
        # Attached afresh, since a host may have replaced the methods in the meantime.
        if attachment := attachment_of(model):
            history = attachment.runner.report if attachment.runner else history
            attachment.remove()
        history.notes.pop(NO_FP8_NOTE, None)
        runner = Runner(model, policy, replay, history)
        runner.programs_on(hosts.home_device(model))
        Attachment(model, hosts.entry_points(model), runner)
    for model in tenancies.keys() & denoisers_of(target):
        tenancies[model].before_call = Rehearsal(target)
    return target


def _can_be_captured(name: str, model: torch.nn.Module) -> bool:
    """TorchScript runs where capture cannot see it, and Dynamo would trace capture itself."""
    if is_compiled := compile_backend.is_compiled(model):
        message = f"Headrace: {name} is left to torch.compile. To accelerate it, take that call out."
        warnings.warn(message, HeadraceWarning, stacklevel=1)
    return not (is_compiled or isinstance(model, torch.jit.ScriptModule))


def obstacle_for(target: object) -> str | None:
    return obstacles.obstacle_in(module for _, module in hosts.modules_of(target))


def _release_weights(model: torch.nn.Module) -> None:
    """Takes back from an earlier budget the weights that it still holds."""
    attachment = attachment_of(model)
    if attachment and attachment.runner and attachment.runner.tenancy:
        attachment.runner.forget()
        attachment.runner.tenancy.release()


def _align_weights(model: torch.nn.Module) -> None:
    """Weights mapped from an older safetensors file can start at any byte. Kernels need whole elements."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in ORDINARY_TYPES and tensor.layout == torch.strided and tensor.data_ptr() % tensor.itemsize:
            tensor.data = tensor.data.clone()


def runners_of(target: object) -> dict[str, Runner]:
    attachments = {name: attachment_of(module) for name, module in hosts.modules_of(target)}
    return {name: it.runner for name, it in attachments.items() if it is not None and it.runner is not None}


def fp8_launches(target: object) -> int:
    reports = (runner.report for runner in runners_of(target).values())
    return sum(count for report in reports for kernel, count in report.kernels.items() if "_fp8_" in kernel)


def vulkan_device_of(target: object) -> torch.device | None:
    """The one on which any of the target's models runs."""
    engines = (engine for runner in runners_of(target).values() for engine in runner.engines())
    return next((engine for engine in engines if engine.type == "vulkan"), None)


def restore(target: T, /) -> T:
    """Makes the target plain again, and frees what the engine held for it. The weights keep their bits throughout."""
    for _, module in hosts.modules_of(target):
        if attachment := attachment_of(module):
            _release_weights(module)
            attachment.remove()
    return target


def refresh(target: T, /) -> T:
    """Forgets every capture, plan and copy. Needed only after a change that Headrace cannot see.

    That is a change to a global variable or, on Vulkan, to a few elements of a large weight through `.data` or NumPy.
    """
    for runner in runners_of(target).values():
        runner.forget()
    return target


def report(target: object, /) -> Report:
    """What the engine has done for the target so far. Prints as a table."""
    is_compiled_function = not isinstance(target, torch.nn.Module) and compile_backend.is_compiled(target)
    runners = {} if is_compiled_function else runners_of(target)
    reports = {name: runner.report for name, runner in runners.items()}
    has_compiled = compile_backend.REPORT.calls + compile_backend.REPORT.plain_calls > 0
    if has_compiled and (
        is_compiled_function or any(compile_backend.is_compiled(it) for _, it in hosts.modules_of(target))
    ):
        reports["torch.compile"] = compile_backend.REPORT
    if not reports:
        if not is_compiled_function and (reason := obstacle_for(target)):
            return StandIns(reason).report(target)
        raise UsageError(f"This {type(target).__name__} is not accelerated. Call headrace.accelerate on it first.")
    for runner in runners.values():
        if runner.tenancy:
            runner.tenancy.describe_in(runner.report)
    TIMELINE.settle()
    total = Report.total(reports)
    if spill.is_enabled():
        total.spilled_bytes = sum(spill.status(index).peak_spilled_bytes for index in range(torch.cuda.device_count()))
    return total


@contextlib.contextmanager
def plain(target: object, /) -> Iterator[None]:
    """Runs the target in PyTorch for a while, on all threads, and keeps its plans."""
    runners = runners_of(target).values()
    for runner in runners:
        runner.yield_to_pytorch()
        runner.paused += 1
    try:
        yield
    finally:
        for runner in runners:
            runner.paused -= 1
