"""`headrace.check`: one call, run both ways."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from headrace import api, hosts, measure
from headrace.errors import Error
from headrace.hosts import home_device
from headrace.sizes import format_bytes


@dataclass(frozen=True)
class Comparison:
    plain_seconds: float
    headrace_seconds: float
    plain_bytes: int
    """Peak working memory, weights aside."""
    headrace_bytes: int
    difference: float
    """The largest relative L2 difference between the two results' tensors or pictures."""
    in_fp8: bool = False
    """Some of Headrace's kernels ran in fp8, so the difference is mostly their error."""

    @property
    def speedup(self) -> float:
        return self.plain_seconds / self.headrace_seconds

    def __str__(self) -> str:
        return (
            f"{'':10}{'time':>12}{'memory':>14}\n"
            f"{'plain':10}{self.plain_seconds * 1e3:9.1f} ms{format_bytes(self.plain_bytes):>14}\n"
            f"{'Headrace':10}{self.headrace_seconds * 1e3:9.1f} ms{format_bytes(self.headrace_bytes):>14}\n"
            f"{self.speedup:.2f}x plain's speed; relative difference {self.difference:.1e}"
            f"{', with products or attention in fp8' if self.in_fp8 else ''}"
        )


@contextlib.contextmanager
def _random_state_kept(arguments: object, device: torch.device) -> Iterator[None]:
    generators = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Generator)]
    states, python_state = [generator.get_state() for generator in generators], random.getstate()
    is_gpu = device.type in ("cuda", "xpu")
    try:
        with torch.random.fork_rng([device] if is_gpu else [], device_type=device.type if is_gpu else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def _running_statistics_kept(target: object) -> Iterator[None]:
    buffers = [it for _, module in hosts.modules_of(target) if module.training for it in module.buffers(recurse=False)]
    saved = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, values in zip(buffers, saved, strict=True):
            buffer.data.copy_(values)


def check(target: Any, /, *args: Any, **kwargs: Any) -> Comparison:
    """Calls the target plain and accelerated, and prints and returns time, memory and the difference.

    The target is a pipeline, a module, or a method of one such as `vae.decode`.
    Each side is timed on its second call, without gradients. All calls get the same random numbers and their own copy
    of the tensor arguments. Generators and running statistics are left as they were, and so is a target that was not
    accelerated.
    """
    function, target = target, getattr(target, "__self__", target)
    if reason := api.obstacle_for(target):
        raise Error(reason)
    places = [home_device(model) for model in hosts.models_of(target).values()]
    places += [leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device = next((place for place in places if place.type != "cpu"), torch.device("cpu"))

    # Looked up for each call, since accelerating replaces it.
    entry = next((name for name in hosts.entry_points(target) if getattr(target, name) == function), "")

    def own_call() -> Callable[[], Any]:
        own_args, own_kwargs = tree_map(lambda it: it.clone() if isinstance(it, torch.Tensor) else it, (args, kwargs))
        return lambda: getattr(target, entry, function)(*own_args, **own_kwargs)

    def run(accelerated: bool) -> tuple[Any, float, int]:
        with _random_state_kept((args, kwargs), device), _running_statistics_kept(target), torch.no_grad():
            own_call()()
        with _random_state_kept((args, kwargs), device), _running_statistics_kept(target), torch.no_grad():
            call = own_call()
            with measure.PeakMemory(device, arena=accelerated, vulkan=api.vulkan_device_of(target)) as memory:
                result, seconds = measure.timed(call, device)
        return result, seconds, memory.bytes

    with api.plain(target):
        expected, plain_seconds, plain_bytes = run(accelerated=False)
    with contextlib.ExitStack() as undo:
        if not api.runners_of(target):
            undo.callback(api.restore, api.accelerate(target))
        earlier_launches = api.fp8_launches(target)
        result, seconds, held_bytes = run(accelerated=True)
        in_fp8 = api.fp8_launches(target) > earlier_launches
    difference = measure.relative_error(result, expected)
    comparison = Comparison(plain_seconds, seconds, plain_bytes, held_bytes, difference, in_fp8)
    print(comparison)
    return comparison
