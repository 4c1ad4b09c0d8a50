"""The Vulkan back end on an NVIDIA GPU, where our CUDA one and plain PyTorch can stand beside it."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

import headrace
from headrace import Error
from headrace.bench.card import MIB
from headrace.bench.experiments import Measurements, median_ms
from headrace.bench.fidelity import Reference, require_native, tf32_off
from headrace.bench.rows import Row, Target
from headrace.bench.speech import rows as speech
from headrace.bench.speech.prose import SENTENCES, WARM_UP
from headrace.bench.speech.sides import Samples
from headrace.bench.workloads import SD15, SDXL, VAE, Size, Workload
from headrace.measure import timed
from headrace.voice import Voice

Work = Mapping[str, tuple[Workload, Size]]

_CPU = torch.device("cpu")
_REPEATS = 7


def _start_cold(has_matrices: bool = True) -> None:
    """Before Vulkan is opened. The drivers keep compiled shaders on disk otherwise."""
    os.environ.update({"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"})
    if not has_matrices:
        os.environ["HEADRACE_VULKAN_LIMITS"] = "matrices=0"


class _Subject:
    """A model whose tensors are on the host, as with a CPU-only PyTorch, so its times include the copies."""

    def __init__(self, workload: Workload, sizes: Sequence[Size], device: torch.device) -> None:
        self._workload = workload
        self.plain_model = workload.build(device)
        self._references = {
            size: Reference(workload, self.plain_model, workload.inputs(size, device)) for size in sizes
        }
        self.model = copy.deepcopy(self.plain_model).to(_CPU)
        torch.cuda.empty_cache()

    def call_at(self, size: Size) -> Callable[[], torch.Tensor]:
        return partial(self._workload.call, self.model, self._workload.inputs(size, _CPU))

    def first_call_ms(self, size: Size) -> tuple[float, float]:
        """Its time, and its error as a part of what the fidelity rule allows."""
        result, seconds = timed(self.call_at(size), _CPU)
        require_native(self.model)
        reference = self._references[size]
        return 1e3 * seconds, reference.check("Vulkan", result) / reference.limit


def _time_against_cuda(
    subject: _Subject, sides: Mapping[str, Callable[[], torch.Tensor]], sizes: Sequence[Size]
) -> Measurements:
    size, *unseen_sizes = sizes
    _, opening_seconds = timed(lambda: headrace.accelerate(subject.model, device="vulkan"), _CPU)
    first_ms, error = subject.first_call_ms(size)
    subject.call_at(size)()
    measured = median_ms({"vulkan": subject.call_at(size)}, _REPEATS, _CPU)
    measured |= median_ms(sides, _REPEATS, next(subject.plain_model.parameters()).device)
    measured |= {"first_s": opening_seconds + (first_ms - measured["vulkan_ms"]) / 1e3, "error": error, "unseen_ms": 0}
    for unseen in unseen_sizes:
        first_ms, _ = subject.first_call_ms(unseen)
        later_ms = median_ms({"later": subject.call_at(unseen)}, 3, _CPU)["later_ms"]
        measured["unseen_ms"] = max(measured["unseen_ms"], first_ms - later_ms)
    return measured


def against_cuda(work: Mapping[str, tuple[Workload, Sequence[Size]]], device: torch.device) -> Measurements:
    """For each model in turn: its first call, later ones beside CUDA's, and then the first at each other size."""
    _start_cold()
    timings = {}
    for name, (workload, sizes) in work.items():
        subject, inputs = _Subject(workload, sizes, device), workload.inputs(sizes[0], device)
        on_cuda = headrace.accelerate(copy.deepcopy(subject.plain_model))
        sides = {
            "plain": partial(workload.call, subject.plain_model, inputs),
            "cuda": partial(workload.call, on_cuda, inputs),
        }
        for call in [*sides.values()] * 2:
            call()
        require_native(on_cuda)
        timings[name] = partial(_time_against_cuda, subject, sides, sizes)
    return _gather(timings)


def _gather(timings: Mapping[str, Callable[[], Measurements]]) -> Measurements:
    return {f"{name}_{key}": value for name, timing in timings.items() for key, value in timing().items()}


def _time_products(subject: _Subject, size: Size) -> Measurements:
    headrace.accelerate(subject.model, device="vulkan")
    _, error = subject.first_call_ms(size)
    if any("matrix" in kernel for kernel in headrace.report(subject.model).kernels):
        raise Error("matrix units were used, since Vulkan was already open in this process")
    measured = median_ms({"vulkan": subject.call_at(size)}, 3, _CPU)
    with headrace.profiling(repeats=2) as breakdown:
        subject.call_at(size)()
    products = [it for it in breakdown.launches if it.kind in ("product", "convolution")]
    rate = sum(it.flops for it in products) / sum(it.seconds for it in products)
    return measured | {"tflops": rate / 1e12, "error": error}


def _time_cublas(side: int, device: torch.device) -> Measurements:
    matrix = torch.randn(side, side, device=device)
    with tf32_off():
        milliseconds = median_ms({"product": lambda: matrix @ matrix}, _REPEATS, device)["product_ms"]
    return {"tflops": 2 * side**3 / milliseconds / 1e9}


def without_matrices(work: Work, side: int, device: torch.device) -> Measurements:
    """The rate of all of a call's products and convolutions, each timed alone, and of cuBLAS in float32."""
    _start_cold(has_matrices=False)
    timings = {name: partial(_time_products, _Subject(it, [size], device), size) for name, (it, size) in work.items()}
    return _gather({"cublas": partial(_time_cublas, side, device), **timings})


def _time_capped(subject: _Subject, size: Size, budget_bytes: int) -> Measurements:
    headrace.accelerate(subject.model, device="vulkan", memory_budget=budget_bytes)
    _, error = subject.first_call_ms(size)
    report = headrace.report(subject.model)
    if not report.split_ops or report.peak_bytes > budget_bytes:
        raise Error(f"the decode split {report.split_ops} ops, and held {report.peak_bytes // MIB} MiB")
    return median_ms({"vulkan": subject.call_at(size)}, 2, _CPU) | {"error": error, "mib": report.peak_bytes / MIB}


def capped(workload: Workload, size: Size, budget_bytes: int, device: torch.device) -> Measurements:
    """A call on a device that refuses to allocate more than the budget."""
    os.environ["HEADRACE_VULKAN_LIMITS"] = f"memory={budget_bytes}"
    return _gather({"capped": partial(_time_capped, _Subject(workload, [size], device), size, budget_bytes)})


def _time_speech(name: str, sentences: Sequence[str], expected: Samples) -> Measurements:
    def first_sentence() -> Voice:
        voice = Voice(name, device="vulkan")
        voice.speak(WARM_UP, seed=0)
        return voice

    voice, first_seconds = timed(first_sentence, _CPU)
    samples, seconds = timed(lambda: voice.speak(" ".join(sentences), seed=0), _CPU)
    difference = speech.require_alike("kokoro", voice.speak(sentences[0], seed=0), expected, "the CPU's")
    return {"first_s": first_seconds, "speed": len(samples) / voice.sample_rate / seconds, "difference": difference}


def kokoro(sentences: Sequence[str], has_matrices: bool, _device: torch.device) -> Measurements:
    """From loading the voice to its first word, and then one call for sentences of unseen lengths."""
    _start_cold(has_matrices)
    name = speech.voice_of("kokoro")
    speech.require_unseen_lengths(name, sentences)
    timing = partial(_time_speech, name, sentences, Voice(name).speak(sentences[0], seed=0))
    return _gather({"matrices" if has_matrices else "plain": timing})


def _step_targets(name: str) -> tuple[Target, ...]:
    def ratio(side: str) -> Callable[[Measurements], float]:
        return lambda m: m[f"{name}_vulkan_ms"] / m[f"{name}_{side}_ms"]

    sides = f"plain {{{name}_plain_ms:.1f}}, CUDA {{{name}_cuda_ms:.1f}}, Vulkan {{{name}_vulkan_ms:.1f}} ms"
    unseen = f"{{{name}_unseen_ms:.0f}} ms more than later calls"
    return (
        Target(f"{name}: time, against our CUDA", ratio("cuda"), "x", "at most", 2.5, sides),
        Target(f"{name}: time, against plain on CUDA", ratio("plain"), "x", "at most", 1, sides),
        Target(f"{name}: extra at an unseen size", lambda m: m[f"{name}_unseen_ms"], " ms", "at most", 250, unseen),
    )


def _rate_target(name: str) -> Target:
    return Target(
        f"{name}: products and convolutions, against cuBLAS in float32",
        lambda m: 100 * m[f"{name}_tflops"] / m["cublas_tflops"],
        "%",
        "at least",
        40,
        f"cuBLAS {{cublas_tflops:.1f}}, Vulkan {{{name}_tflops:.1f}} TFLOP/s; {{{name}_vulkan_ms:.0f}} ms a call",
    )


def _speech_targets(side: str, title: str, bound: float) -> tuple[Target, ...]:
    speed, first = f"{{{side}_speed:.0f}} times real time", f"{{{side}_first_s:.1f}} s, with loading"
    return (
        Target(f"unseen sentences, {title}", lambda m: m[f"{side}_speed"], "x", "at least", bound, speed),
        Target(f"first word with no cache, {title}", lambda m: m[f"{side}_first_s"], " s", "at most", 10, first),
    )


_STEPS: Work = {"sd15": (SD15, (512, 512)), "sdxl": (SDXL, (1024, 1024)), "vae": (VAE, (1024, 1024))}
_XL_SIZES = ((1024, 1024), (1152, 896), (1360, 1152))

ROWS = (
    Row(
        "vulkan-sd15",
        "cuda",
        (partial(against_cuda, {"sd15": (SD15, ((512, 512), (576, 448), (680, 576)))}),),
        _step_targets("sd15"),
    ),
    Row(
        "vulkan-sdxl",
        "cuda",
        (partial(against_cuda, {"sdxl": (SDXL, _XL_SIZES), "vae": (VAE, _XL_SIZES)}),),
        (
            *_step_targets("sdxl"),
            *_step_targets("vae"),
            Target(
                "extra for the first step and decode, with no cache",
                lambda m: m["sdxl_first_s"] + m["vae_first_s"],
                " s",
                "at most",
                10,
                "step {sdxl_first_s:.1f}, decode {vae_first_s:.1f} s",
            ),
        ),
    ),
    Row("vulkan-no-matrices", "cuda", (partial(without_matrices, _STEPS, 8192),), tuple(map(_rate_target, _STEPS))),
    Row(
        "vulkan-kokoro",
        "cuda",
        tuple(partial(kokoro, SENTENCES, has_matrices) for has_matrices in (True, False)),
        (*_speech_targets("matrices", "with matrices", 120), *_speech_targets("plain", "without matrices", 80)),
    ),
    Row(
        "vulkan-vae-2048",
        "cuda",
        (partial(capped, VAE, (2048, 2048), 3 << 29),),
        (
            Target(
                "error in 1.5 GiB, against what the fidelity rule allows",
                lambda m: m["capped_error"],
                "x",
                "at most",
                1,
                "Vulkan {capped_vulkan_ms:.0f} ms in {capped_mib:.0f} MiB",
            ),
        ),
    ),
)
