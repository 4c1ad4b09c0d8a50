"""`headrace.attention` against PyTorch's attention kernels, by the time that each keeps the GPU busy."""

import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import headrace
from headrace import Error
from headrace.bench.experiments import Measurements
from headrace.bench.fidelity import LOW_PRECISION_FACTOR
from headrace.bench.rows import Row, Target
from headrace.measure import relative_error, timed
from headrace.standalone_attention import REPORT

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_ROUNDS = 5
_CALLS_IN_ROUND = 8
_FIRST_HOLD_CYCLES = 1 << 22
_LONGEST_HOLD_CYCLES = 1 << 31


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    head_size: int

    @property
    def name(self) -> str:
        return "x".join(map(str, self))


SIZES = (
    Sizes(2, 8, 4096, 4096, 40),
    Sizes(2, 8, 4096, 77, 40),
    Sizes(2, 8, 1024, 1024, 80),
    Sizes(2, 10, 4096, 4096, 64),
    Sizes(2, 20, 1024, 1024, 64),
    Sizes(1, 24, 7920, 7920, 128),
)
WIDE_HEAD = Sizes(1, 1, 16384, 16384, 512)
"""The VAE's."""
_WIDE_PEERS = ("xformers", "math")  # PyTorch's other back ends refuse so wide a head.
_PEERS = {
    "xformers": SDPBackend.EFFICIENT_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
_TITLES = {"xformers": "xformers' kernel", "flash": "FlashAttention-2", "cudnn": "cuDNN", "math": "unfused"}


def _attend_with(peer: str, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(_PEERS[peer]):
        by_head = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(*by_head).transpose(1, 2)


def _call(attend: Attend, operands: Sequence[Tensor], dy: Tensor | None) -> tuple[Tensor, ...]:
    """The result and, given its gradient, the operands'."""
    if dy is None:
        return (attend(*operands),)
    with torch.enable_grad():
        result = attend(*operands)
        return result.detach(), *torch.autograd.grad(result, operands, dy)


def _busy_us(calls: Mapping[str, Callable[[], object]]) -> Measurements:
    """The host is slower than the small kernels, so the GPU is held until all of a round's calls are queued."""
    times: dict[str, list[float]] = {side: [] for side in calls}
    hold_cycles = _FIRST_HOLD_CYCLES
    for side, call in [*calls.items()] * _ROUNDS:
        while True:
            start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
            torch.cuda._sleep(hold_cycles)  # type: ignore[no-untyped-call]
            start.record()
            for _ in range(_CALLS_IN_ROUND):
                call()
            end.record()
            was_held = not start.query()
            end.synchronize()
            if was_held:
                break
            hold_cycles *= 2
            if hold_cycles > _LONGEST_HOLD_CYCLES:
                raise Error(f"{side} waits for the GPU, so its kernels cannot be timed apart from the host")
        times[side].append(1e3 * start.elapsed_time(end) / _CALLS_IN_ROUND)
    return {f"{side}_us": statistics.median(rounds) for side, rounds in times.items()}


def _compare(sizes: Sizes, peers: Sequence[str], backward: bool, device: torch.device) -> Measurements:
    generator = torch.Generator(device).manual_seed(0)
    *operands, dy = (
        torch.randn(sizes.batch, tokens, sizes.heads, sizes.head_size, generator=generator, device=device).half()
        for tokens in (sizes.queries, sizes.keys, sizes.keys, sizes.queries)
    )

    def bound(attend: Attend, dtype: torch.dtype = torch.float16) -> Callable[[], tuple[Tensor, ...]]:
        leaves = [it.detach().to(dtype).requires_grad_(backward) for it in operands]
        return partial(_call, attend, leaves, dy.to(dtype) if backward else None)

    calls = {peer: bound(partial(_attend_with, peer)) for peer in peers} | {"headrace": bound(headrace.attention)}
    exact = bound(partial(_attend_with, "xformers"), torch.float32)()
    firsts = {side: timed(call, device) for side, call in calls.items()}
    errors = {side: list(map(relative_error, results, exact)) for side, (results, _) in firsts.items()}
    judge = "flash" if "flash" in peers else "xformers"
    excess = max(ours / theirs for ours, theirs in zip(errors["headrace"], errors[judge], strict=True))
    if not excess <= LOW_PRECISION_FACTOR:
        raise Error(f"at {sizes.name}, Headrace is {excess:.2f} times as far from float32 as {_TITLES[judge]}")
    first_calls = {f"{side}_first_ms": 1e3 * seconds for side, (_, seconds) in firsts.items()}
    return _busy_us(calls) | first_calls | {"error_ratio": excess}


def against(all_sizes: Sequence[Sizes], peers: Sequence[str], backward: bool, device: torch.device) -> Measurements:
    """Microseconds for each size and side in float16, on tensors laid out as xformers takes them."""
    fallbacks = REPORT.fallback_ops.total()
    measured = {
        f"{sizes.name}_{key}": value
        for sizes in all_sizes
        for key, value in _compare(sizes, peers, backward, device).items()
    }
    if REPORT.fallback_ops.total() > fallbacks:
        raise Error("headrace.attention fell back to PyTorch")
    return measured


def on_sm80_path(
    all_sizes: Sequence[Sizes], peers: Sequence[str], backward: bool, device: torch.device
) -> Measurements:
    """The same with the kernels of an A100 or a GeForce card. The engine must not have opened the device yet."""
    os.environ["HEADRACE_FORCE_SM80"] = "1"
    return against(all_sizes, peers, backward, device)


def _speed_up(sizes: Sizes, peer: str, measured: Measurements) -> float:
    return measured[f"{sizes.name}_{peer}_us"] / measured[f"{sizes.name}_headrace_us"]


def _target(sizes: Sizes, peer: str, bound: float) -> Target:
    sides = f"{_TITLES[peer]} {{{sizes.name}_{peer}_us:.1f}}, Headrace {{{sizes.name}_headrace_us:.1f}} µs"
    title = f"{sizes.name}, against {_TITLES[peer]}"
    return Target(title, partial(_speed_up, sizes, peer), "x", "at least", bound, sides)


def _times(side: str, unit: str = "us", all_sizes: Sequence[Sizes] = SIZES) -> str:
    return " / ".join(f"{{{sizes.name}_{side}_{unit}:.1f}}" for sizes in all_sizes)


ROWS = (
    Row(
        "attention",
        "cuda",
        (partial(against, SIZES, ("xformers", "flash"), True),),
        tuple(_target(sizes, peer, bound) for sizes in SIZES for peer, bound in (("xformers", 2), ("flash", 1))),
    ),
    Row(
        "attention-forward",
        "cuda",
        (partial(against, SIZES, ("flash", "cudnn"), False),),
        (
            *(_target(sizes, "flash", 1) for sizes in SIZES),
            Target(
                "time against cuDNN's, geometric mean",
                lambda m: 1 / statistics.geometric_mean(_speed_up(sizes, "cudnn", m) for sizes in SIZES),
                "x",
                "at most",
                1.1,
                f"cuDNN {_times('cudnn')}, Headrace {_times('headrace')} µs",
            ),
            Target(
                "first call at a shape, the worst after the process's first",
                lambda m: max(m[f"{sizes.name}_headrace_first_ms"] for sizes in SIZES[1:]),
                " ms",
                "at most",
                None,
                f"cuDNN {_times('cudnn', 'first_ms')}, Headrace {_times('headrace', 'first_ms')} ms",
            ),
        ),
    ),
    Row(
        "attention-512",
        "cuda",
        (partial(against, [WIDE_HEAD], _WIDE_PEERS, False),),
        (
            Target(
                f"{WIDE_HEAD.name}, against PyTorch's best",
                lambda m: min(_speed_up(WIDE_HEAD, peer, m) for peer in _WIDE_PEERS),
                "x",
                "at least",
                2.5,
                "".join(f"{_TITLES[peer]} {_times(peer, 'us', [WIDE_HEAD])}, " for peer in _WIDE_PEERS)
                + f"Headrace {_times('headrace', 'us', [WIDE_HEAD])} µs",
            ),
        ),
    ),
    Row(
        "attention-sm80",
        "cuda",
        (partial(on_sm80_path, SIZES, ("flash",), False),),
        tuple(_target(sizes, "flash", 1) for sizes in SIZES),
    ),
)
