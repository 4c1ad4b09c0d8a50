"""Plans a pipeline's decode before its first step, so that a job that could not end is refused before the wait."""

import inspect
import math
import weakref
from collections import deque
from typing import Any

import torch

from headrace import hosts, plans
from headrace.attachment import attachment_of
from headrace.errors import OutOfMemoryError

# A rehearsal costs a capture and a plan, so it is left out where there is plainly room. Stable Diffusion's VAE takes
# about 350 bytes a pixel at its smallest split in float32, and Wan's takes fewer.
_AMPLE_BYTES_PER_PIXEL = 1024
_REMEMBERED_SIZES = 64
_DENOISERS = ("unet", "transformer", "transformer_2", "controlnet")


class Rehearsal:
    """Called before each call of a pipeline's denoiser.

    diffusers has no hook between choosing a size and the first step, and `__call__` cannot be wrapped on an instance,
    so the job is read from the pipeline's running frame. Whatever is not recognised there is judged at its decode.
    """

    def __init__(self, pipeline: object) -> None:
        self._pipeline = weakref.ref(pipeline)
        self._passed: deque[object] = deque(maxlen=_REMEMBERED_SIZES)

    def __call__(self) -> None:
        pipeline: Any = self._pipeline()
        latents = None if pipeline is None else _latents_to_decode(pipeline)
        if latents is None or (job := (latents.shape, latents.device)) in self._passed:
            return
        vae = getattr(pipeline, "vae", None)
        if vae is not None and _needs_rehearsal(vae, _pixels_of(pipeline, latents.shape), latents.device):
            _rehearse_decode(pipeline, latents)
        self._passed.append(job)


def denoisers_of(target: object) -> list[torch.nn.Module]:
    if isinstance(target, torch.nn.Module):
        return []
    return [model for name, model in hosts.models_of(target).items() if name in _DENOISERS]


def _latents_to_decode(pipeline: object) -> torch.Tensor | None:
    code = getattr(inspect.unwrap(type(pipeline).__call__), "__code__", None)
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    job = {} if frame is None else frame.f_locals
    latents = job.get("latents")
    decodes = job.get("self") is pipeline and job.get("output_type", "latent") != "latent"
    return latents if decodes and isinstance(latents, torch.Tensor) else None


def _pixels_of(pipeline: Any, shape: torch.Size) -> int:
    """Zero unless the latents go to the VAE as they are: some pipelines pack them, or decode a frame at a time."""
    config = getattr(pipeline.vae, "config", {})
    if len(shape) == 4 and shape[1] == config.get("latent_channels"):
        scale = getattr(pipeline, "vae_scale_factor", 0) ** 2
    elif len(shape) == 5 and shape[1] == config.get("z_dim"):
        scale = getattr(pipeline, "vae_scale_factor_spatial", 0) ** 2 * getattr(
            pipeline, "vae_scale_factor_temporal", 0
        )
    else:
        return 0
    return int(scale * shape[0] * math.prod(shape[2:]))


def _has_hooks(model: torch.nn.Module) -> bool:
    """They would see a call that the user did not make."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_hf_hook", "_diffusers_hook")
    return any(vars(module).get(name) for module in model.modules() for name in names)


def _needs_rehearsal(vae: torch.nn.Module, pixels: int, device: torch.device) -> bool:
    runner = attachment.runner if (attachment := attachment_of(vae)) else None
    if not pixels or runner is None or runner.tenancy is None or runner.paused or hosts.home_device(vae) != device:
        return False
    if isinstance(programs := runner.programs_on(device), str):
        return False
    room_bytes = runner.tenancy.budget.on(programs.engine).room_bytes()
    return room_bytes < pixels * _AMPLE_BYTES_PER_PIXEL and not _has_hooks(vae)


def _rehearse_decode(pipeline: Any, latents: torch.Tensor) -> None:
    vae = pipeline.vae
    upcasts = vae.dtype == torch.float16 and vae.config.get("force_upcast") and hasattr(pipeline, "upcast_vae")
    try:
        if upcasts:
            vae.to(dtype=torch.float32)
        with plans.rehearsing():
            vae.decode(torch.zeros_like(latents, dtype=vae.dtype), return_dict=False)
    except OutOfMemoryError as error:
        error.args = (f"The VAE could not decode this job, so its steps were not run. {error}",)
        raise
    finally:
        if upcasts:
            vae.to(dtype=torch.float16)
        if latents.is_cuda:
            torch.cuda.empty_cache()
