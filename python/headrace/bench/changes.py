"""What changes to a warm UNet cost: checkpoints, LoRAs, a ControlNet's strength and FreeU."""

import copy
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import headrace
from headrace.bench.card import used_mib
from headrace.bench.experiments import Call, Measurements, median_ms
from headrace.bench.fidelity import Reference, require_native
from headrace.bench.rows import Row, Target
from headrace.bench.workloads import SDXL, Size, Workload
from headrace.measure import timed

Change = Callable[[Any], object]

_RANK = 32
_PRODUCTS = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
_WARM_CALLS = 3  # The second records the CUDA graph.


def add_lora(model: Any, seed: int = 0, rank: int = _RANK) -> None:
    """On every attention and feed-forward product."""
    from peft import LoraConfig

    torch.manual_seed(seed)
    with model.device:
        model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=_PRODUCTS))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.02)


def enable_freeu(model: Any) -> None:
    model.enable_freeu(s1=0.9, s2=0.2, b1=1.3, b2=1.4)


def _load_checkpoint(model: Any, gain: float) -> None:
    """At other addresses, which is the slower case."""
    model.load_state_dict({name: value * gain for name, value in model.state_dict().items()}, assign=True)


def _check(workload: Workload, model: torch.nn.Module, size: Size, device: torch.device) -> Measurements:
    inputs = workload.inputs(size, device)
    reference = Reference(workload, copy.deepcopy(model), inputs)
    error = reference.check("Headrace", workload.call(model, inputs))
    require_native(model)
    return {"headrace_error": error, "error_limit": reference.limit}


def changed_step(workload: Workload, size: Size, change: Change, repeats: int, device: torch.device) -> Measurements:
    """A warm step with the change and without it."""
    base = workload.build(device)
    change(changed := copy.deepcopy(base))
    calls: dict[str, Call] = {
        side: partial(workload.call, headrace.accelerate(model), workload.inputs(size, device))
        for side, model in {"base": base, "changed": changed}.items()
    }
    median_ms(calls, _WARM_CALLS, device)
    return median_ms(calls, repeats, device) | _check(workload, changed, size, device)


def first_steps(workload: Workload, size: Size, device: torch.device) -> Measurements:
    """How much longer the first step after each change takes than later ones."""
    from diffusers import ControlNetModel

    def extra_ms(call: Call) -> float:
        gc.collect()  # Of what the loading left behind.
        seconds = timed(call, device)[1]
        return 1e3 * seconds - median_ms({"later": call}, 5, device)["later_ms"]

    model: Any = headrace.accelerate(workload.build(device))
    inputs = workload.inputs(size, device)
    step, measured = partial(workload.call, model, inputs), {}
    median_ms({"warm": step}, _WARM_CALLS, device)
    changes: dict[str, Change] = {
        "checkpoint": partial(_load_checkpoint, gain=1.01),
        "added": add_lora,
        "scale": lambda model: model.set_adapters("default", 0.6),
        "removed": lambda model: model.unload_lora(),
    }
    for name, change in changes.items():
        change(model)
        measured[f"{name}_ms"] = extra_ms(step)

    with device:
        control = headrace.accelerate(ControlNetModel.from_unet(model).to(workload.dtype).eval())
    image = torch.rand(2, 3, size[1], size[0], device=device, dtype=workload.dtype)

    def guide(strength: float) -> Any:
        return control(inputs["latents"], inputs["timestep"], inputs["text"], image, strength, added_cond_kwargs=inputs)

    median_ms({"warm": partial(guide, 1.0)}, _WARM_CALLS, device)
    measured["strength_ms"] = extra_ms(partial(guide, 0.6))
    require_native(control)
    return measured | _check(workload, model, size, device)


def switching_rounds(workload: Workload, size: Size, rounds: int, device: torch.device) -> Measurements:
    """Each round loads the other of two checkpoints and the next of three LoRAs. Six rounds see every pair."""
    model: Any = headrace.accelerate(workload.build(device))
    step = partial(workload.call, model, workload.inputs(size, device))
    measured: Measurements = {}
    checkpoints = [{name: value * gain for name, value in model.state_dict().items()} for gain in (1, 1.01)]
    for index in range(rounds):
        model.load_state_dict(checkpoints[index % 2])
        add_lora(model, seed=index % 3, rank=_RANK >> index % 3)
        median_ms({"adapted": step}, _WARM_CALLS, device)
        model.unload_lora()
        if when := {min(12, rounds // 2) - 1: "early", rounds - 1: "last"}.get(index):
            gc.collect()
            measured |= {f"{when}_mib": used_mib(device), f"{when}_host_mib": used_mib(torch.device("cpu"))}
    return measured | _check(workload, model, size, device)


def _slow_down(name: str, title: str, change: Change, bound: float) -> Row:
    sides = "without {base_ms:.1f}, with {changed_ms:.1f} ms"
    target = Target(title, lambda m: m["changed_ms"] / m["base_ms"], "x", "at most", bound, sides)
    return Row(name, "cuda", (partial(changed_step, SDXL, (1024, 1024), change, 9),), (target,))


def _worst(title: str, names: tuple[str, ...], bound: float) -> Target:
    sides = ", ".join(f"{name} {{{name}_ms:.0f}}" for name in names) + " ms"
    return Target(title, lambda m: max(m[f"{name}_ms"] for name in names), " ms", "at most", bound, sides)


def _growth(title: str, key: str, bound: float) -> Target:
    sides = f"round 12 {{early_{key}:.0f}}, round 50 {{last_{key}:.0f}} MiB"
    return Target(title, lambda m: m[f"last_{key}"] - m[f"early_{key}"], " MiB", "at most", bound, sides)


ROWS = (
    Row(
        "sdxl-changes",
        "cuda",
        (partial(first_steps, SDXL, (1024, 1024)),),
        (
            _worst("extra time after a new checkpoint, scale or strength", ("checkpoint", "scale", "strength"), 150),
            _worst("extra time after a LoRA is added or removed", ("added", "removed"), 400),
        ),
    ),
    _slow_down("sdxl-lora", "step with an unfused LoRA, against none", add_lora, 1.2),
    _slow_down("sdxl-freeu", "step with FreeU, against none", enable_freeu, 1.05),
    Row(
        "sdxl-rounds",
        "cuda",
        (partial(switching_rounds, SDXL, (1024, 1024), 50),),
        # The host's allocator wavers by a few MiB. One leaked LoRA would be 20 to 80.
        (_growth("growth of GPU memory while switching", "mib", 0), _growth("growth of host memory", "host_mib", 16)),
    ),
)
