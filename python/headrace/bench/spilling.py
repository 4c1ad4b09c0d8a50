"""The spilling allocator's rows. The models are plain: nothing here is accelerated."""

import statistics
from functools import partial

import torch

from headrace import Error, spill
from headrace.bench.card import MIB, card_with_only
from headrace.bench.experiments import Measurements
from headrace.bench.rows import Row, Target
from headrace.bench.video import WAN_VAE
from headrace.bench.workloads import SDXL, Size, Workload
from headrace.measure import relative_error, timed


def roomy_call(workload: Workload, size: Size, repeats: int, side: str, device: torch.device) -> Measurements:
    """A warm call with room to spare, on the allocator of the side "torch" or "headrace"."""
    if side == "headrace":
        spill.enable()
    call = partial(workload.call, workload.build(device), workload.inputs(size, device))
    result = call()
    if spill.status().peak_spilled_bytes:
        raise Error("this row needs room to spare, but the card was full")
    if not result.isfinite().all():
        raise Error("the result is not finite")
    return {f"{side}_ms": 1e3 * statistics.median(timed(call, device)[1] for _ in range(repeats))}


def cramped_call(workload: Workload, size: Size, share: float, device: torch.device) -> Measurements:
    """A call with room to spare, and twice more on a card that holds only `share` of its weights and activations."""
    spill.enable()
    call = partial(workload.call, workload.build(device), workload.inputs(size, device))
    torch.cuda.reset_peak_memory_stats(device)
    expected = call().cpu()
    needed_bytes = torch.cuda.max_memory_allocated(device)
    measured = {"roomy_s": timed(call, device)[1], "needed_mib": needed_bytes / MIB}
    torch.cuda.empty_cache()
    card_bytes = int(share * needed_bytes)
    with card_with_only(card_bytes - torch.cuda.memory_reserved(device), device):
        for name in ("first_s", "cramped_s"):
            result, measured[name] = timed(call, device)
            measured["difference"] = max(relative_error(result.cpu(), expected), measured.get("difference", 0.0))
            del result
    if not (spilled_bytes := spill.status().peak_spilled_bytes):
        raise Error("nothing spilled, so the card was not too small")
    return measured | {
        "card_mib": card_bytes / MIB,
        "spilled_mib": spilled_bytes / MIB,
        "slowdown": measured["cramped_s"] / measured["roomy_s"],
    }


ROWS = (
    Row(
        "spill-sdxl",
        "cuda",
        tuple(partial(roomy_call, SDXL, (1024, 1024), 31, side) for side in ("torch", "headrace")),
        (
            Target(
                "plain step with room to spare, against torch's allocator",
                lambda m: m["headrace_ms"] / m["torch_ms"],
                "x",
                "at most",
                1.02,
                "torch {torch_ms:.1f}, Headrace {headrace_ms:.1f} ms",
            ),
        ),
    ),
    Row(
        "spill-wan-vae",
        "cuda",
        (partial(cramped_call, WAN_VAE, (1280, 704), 0.8),),
        (
            Target(
                "plain decode on a card 20% too small: difference",
                lambda m: m["difference"],
                "",
                "at most",
                0,
                "roomy {roomy_s:.2f}, spilling {spilled_mib:.0f} MiB {cramped_s:.2f} s: {slowdown:.1f}x slower",
            ),
        ),
    ),
)
