"""Calls under a memory budget, on a card that really has no more. Each expects a process of its own."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

import headrace
from headrace import Error
from headrace.bench.experiments import Measurements
from headrace.bench.fidelity import Reference, require_native
from headrace.bench.workloads import Inputs, Size, Workload
from headrace.measure import relative_error, timed

_TIMED_CALLS = 3
_WARM_CALLS = 2  # The second records a CUDA graph.
# For what the budget leaves out, the result aside: kernels' code and the CUDA graph.
_DRIVER_BYTES = 96 << 20


@contextmanager
def card_with_only(free_bytes: int, device: torch.device) -> Iterator[None]:
    torch.cuda.empty_cache()
    taken_bytes = torch.cuda.mem_get_info(device)[0] - free_bytes if device.type == "cuda" else 0
    ballast = torch.empty(max(taken_bytes, 0), dtype=torch.uint8, device=device)
    yield
    del ballast


def _warm_ms(workload: Workload, model: nn.Module, inputs: Inputs, device: torch.device) -> float:
    call = partial(workload.call, model, inputs)
    seconds = [timed(call, device)[1] for _ in range(_WARM_CALLS + _TIMED_CALLS)]
    return 1e3 * statistics.median(seconds[_WARM_CALLS:])


def _run_capped(
    workload: Workload, model: nn.Module, inputs: Inputs, result_bytes: int, budget_bytes: int, device: torch.device
) -> tuple[Tensor, Measurements]:
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    headrace.accelerate(model, device=str(device), memory_budget=budget_bytes)
    with card_with_only(budget_bytes - weight_bytes + result_bytes + _DRIVER_BYTES, device):
        milliseconds = _warm_ms(workload, model, inputs, device)
        result = workload.call(model, inputs)
    require_native(model)
    report = headrace.report(model)
    if not report.split_ops:
        raise Error(f"{type(model).__name__} fitted the budget with no op split")
    return result, {"headrace_ms": milliseconds, "headrace_mib": report.peak_bytes / 2**20}


def against_plain(workload: Workload, size: Size, budget_bytes: int, device: torch.device) -> Measurements:
    """The time of a capped call, and of plain with all the memory it wants."""
    model, inputs = workload.build(device), workload.inputs(size, device)
    reference = Reference(workload, model, inputs)
    plain_ms = _warm_ms(workload, model, inputs, device)
    result_bytes = workload.call(model, inputs).nbytes
    result, measured = _run_capped(workload, model, inputs, result_bytes, budget_bytes, device)
    checked = {"headrace_error": reference.check("Headrace", result), "error_limit": reference.limit}
    return measured | checked | {"plain_ms": plain_ms}


def against_whole(workload: Workload, size: Size, budget_bytes: int, device: torch.device) -> Measurements:
    """For pictures too large for a float32 reference. A seam is a row that differs far more than the rest do."""
    model, inputs = workload.build(device), workload.inputs(size, device)
    whole = workload.call(headrace.accelerate(model, device=str(device)), inputs)
    headrace.restore(model)
    result, measured = _run_capped(workload, model, inputs, whole.nbytes, budget_bytes, device)
    rows = (result.float() - whole.float()).square().mean(dim=(0, 1, 3)).sqrt()
    return measured | {"difference": relative_error(result, whole), "seam": float(rows.max() / rows.median())}
