"""Calls under a memory budget, on a card that really has no more. Each expects a process of its own."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import headrace
from headrace import Error
from headrace.bench.card import MIB, accelerated_within
from headrace.bench.experiments import Measurements
from headrace.bench.fidelity import Reference, require_native
from headrace.bench.workloads import Inputs, Size, Workload
from headrace.measure import relative_error, timed

_TIMED_CALLS = 3
_WARM_CALLS = 1  # A plan's second use records its CUDA graphs, and each model here has had its first.
# For what the budget leaves out: the code of kernels, which is loaded on first use.
_DRIVER_BYTES = 96 << 20
# Two bfloat16 decodes that are each about 1e-2 from float32, in different directions.
_LARGEST_DIFFERENCE = 3e-2


def _warm_ms(workload: Workload, model: nn.Module, inputs: Inputs, device: torch.device) -> float:
    call = partial(workload.call, model, inputs)
    seconds = [timed(call, device)[1] for _ in range(_WARM_CALLS + _TIMED_CALLS)]
    return 1e3 * statistics.median(seconds[_WARM_CALLS:])


def _run_capped(
    workload: Workload, inputs: Inputs, check: Callable[[Tensor], object], budget_bytes: int, device: torch.device
) -> tuple[Tensor, Measurements]:
    measured = {}

    def check_first_call(model: nn.Module) -> None:
        result, measured["first_s"] = timed(partial(workload.call, model, inputs), device)
        check(result)

    build = partial(workload.build, device)
    with accelerated_within(build, check_first_call, budget_bytes, device, _DRIVER_BYTES) as (model, held_mib):
        measured |= {"headrace_ms": _warm_ms(workload, model, inputs, device), "card_mib": held_mib()}
        result = workload.call(model, inputs)
    require_native(model)
    report = headrace.report(model)
    if not (report.split_ops or report.offloaded_bytes):
        raise Error(f"{type(model).__name__} fitted the budget with no op split and nothing kept on the host")
    return result, measured | {
        "headrace_mib": report.peak_bytes / MIB,
        "offloaded_mib": report.offloaded_bytes / report.calls / MIB,
        "streamed_mib": report.streamed_bytes / report.calls / MIB,
        "host_mib": (report.host_activation_bytes + report.pinned_bytes) / MIB,
    }


def against_plain(workload: Workload, size: Size, budget_bytes: int, device: torch.device) -> Measurements:
    """The time of a capped call, and of plain with all the memory it wants."""
    model, inputs = workload.build(device), workload.inputs(size, device)
    reference = Reference(workload, model, inputs)
    plain_ms = _warm_ms(workload, model, inputs, device)
    del model
    result, measured = _run_capped(workload, inputs, partial(reference.check, "Headrace"), budget_bytes, device)
    checked = {"headrace_error": reference.check("Headrace", result), "error_limit": reference.limit}
    return measured | checked | {"plain_ms": plain_ms}


def against_whole(workload: Workload, size: Size, budget_bytes: int, device: torch.device) -> Measurements:
    """For pictures too large for a float32 reference. A seam is a row that differs far more than the rest do."""
    model, inputs = workload.build(device), workload.inputs(size, device)
    whole = workload.call(headrace.accelerate(model, device=str(device)), inputs)
    del model

    def check(result: Tensor) -> None:
        if not (difference := relative_error(result, whole)) <= _LARGEST_DIFFERENCE:
            raise Error(f"the capped result is {difference:.1e} from the whole one")

    result, measured = _run_capped(workload, inputs, check, budget_bytes, device)
    rows = (result.float() - whole.float()).square().mean(dim=(0, 1, 3)).sqrt()
    return measured | {"difference": relative_error(result, whole), "seam": float(rows.max() / rows.median())}
