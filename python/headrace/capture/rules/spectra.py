"""Rules for filters that scale a few frequencies of an image, as FreeU does. They need no Fourier transform.

The engine has no complex numbers, so each step from `fftn` to `ifftn` is only noted, with a recipe by which PyTorch can
compute it if the model does anything else with it. Taking the real part then gives, for a gain g with s in a box,

    g x + (s - g) * sum over the box of (mean(x cos t) cos t + mean(x sin t) sin t),

where t is a frequency's phase at each pixel.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from headrace.capture.lazy import Fill, Lazy, Recipe, require
from headrace.capture.rules.table import SECOND_RULES, Trace, integers, lowers, register

# Each adds two rows to both products.
_MOST_FREQUENCIES = 64


@dataclasses.dataclass(frozen=True)
class _Spectrum(Recipe):
    image: torch.Tensor
    shifted: bool = False
    inverted: bool = False
    gain: Fill | None = None
    frequencies: tuple[range, ...] = ()
    """Of the gain's box, down the rows and along them."""


def _spectrum(trace: Trace, tensor: Any) -> _Spectrum:
    note = trace.note_on(tensor)
    require(isinstance(note, _Spectrum))
    assert isinstance(note, _Spectrum)
    return note


def _require_image_axes(image: torch.Tensor, dim: Any) -> None:
    require(
        image.ndim >= 2
        and sorted(axis + image.ndim * (axis < 0) for axis in integers((dim,))) == [image.ndim - 2, image.ndim - 1]
    )


def _then(trace: Trace, spectrum: _Spectrum, function: Callable[..., Any], *args: Any, **changes: Any) -> Lazy:
    """PyTorch's transforms choose their own layout, so the recipe makes it the one promised here."""

    def compute(*operands: Any) -> Any:
        return function(*operands).contiguous()

    compute.__name__ = function.__name__
    note = dataclasses.replace(spectrum, function=compute, args=args, **changes)
    return Lazy.without_value(tuple(spectrum.image.shape), torch.complex64, note)


@lowers("fft.fftn")
def fftn(trace: Trace, input: Any, *, dim: Any) -> Lazy:
    require(trace.lazy(input).dtype == torch.float32 and not torch.is_autocast_enabled("cpu"))
    _require_image_axes(input, dim)
    require(not trace.needs_gradient(input))
    image = trace.frozen(input)
    return _then(trace, _Spectrum(torch.fft.fftn, (), image), torch.fft.fftn, image, None, dim)


@lowers("fft.fftshift")
def fftshift(trace: Trace, input: Any, dim: Any) -> Lazy:
    spectrum = _spectrum(trace, input)
    _require_image_axes(input, dim)
    require(not spectrum.shifted and not spectrum.inverted)
    return _then(trace, spectrum, torch.fft.fftshift, input, dim, shifted=True)


@lowers("fft.ifftshift")
def ifftshift(trace: Trace, input: Any, dim: Any) -> Lazy:
    spectrum = _spectrum(trace, input)
    _require_image_axes(input, dim)
    require(spectrum.shifted)
    return _then(trace, spectrum, torch.fft.ifftshift, input, dim, shifted=False)


@lowers("fft.ifftn")
def ifftn(trace: Trace, input: Any, *, dim: Any) -> Lazy:
    spectrum = _spectrum(trace, input)
    _require_image_axes(input, dim)
    require(not spectrum.shifted and not spectrum.inverted)
    return _then(trace, spectrum, torch.fft.ifftn, input, None, dim, inverted=True)


def _multiply(trace: Trace, input: Any, other: Any) -> Lazy:
    spectrum, mask, gain = _spectrum(trace, input), trace.lazy(other), trace.note_on(other)
    require(isinstance(gain, Fill) and spectrum.gain is None and not spectrum.inverted)
    assert isinstance(gain, Fill)
    require(mask.dtype == torch.float32 and mask.rank >= 2 and mask.shape == input.shape[-mask.rank :])
    require(gain.box and all(len(span) == size for span, size in zip(gain.box[:-2], mask.shape[:-2], strict=True)))
    require(math.prod(map(len, gain.box[-2:])) <= _MOST_FREQUENCIES)
    centres = [size // 2 * spectrum.shifted for size in mask.shape[-2:]]
    frequencies = tuple(range(it.start - at, it.stop - at) for it, at in zip(gain.box[-2:], centres, strict=True))
    return _then(trace, spectrum, torch.mul, input, trace.frozen(other), gain=gain, frequencies=frequencies)


register(_multiply, "mul", "Tensor.__mul__", table=SECOND_RULES)


def _turns(frequencies: range, length: int, device: torch.device) -> torch.Tensor:
    """[length, frequencies], in float64, which holds the product of any two indices."""
    positions = torch.arange(length, dtype=torch.float64, device=device)[:, None]
    return positions * torch.arange(frequencies.start, frequencies.stop, dtype=torch.float64, device=device) / length


def _filtered(image: torch.Tensor, gain: Fill, frequencies: tuple[range, ...]) -> torch.Tensor:
    height, width = image.shape[-2:]
    down, along = (_turns(it, size, image.device) for it, size in zip(frequencies, (height, width), strict=True))
    phases = (down[:, None, :, None] + along[None, :, None, :]).flatten(2) * math.tau
    waves = torch.cat([phases.cos().float(), phases.sin().float()], -1)
    # Channels last, as the engine keeps images. Summing each row first gives a GPU enough to do side by side.
    pixels = image.reshape(-1, *(1, *image.shape)[-3:]).permute(0, 2, 3, 1)
    amounts = (waves.mT @ pixels).sum(1) * ((gain.inside - gain.number) / (height * width))
    change = (waves.flatten(0, 1).expand(len(pixels), -1, -1) @ amounts).reshape(pixels.shape)
    return (pixels * gain.number + change).permute(0, 3, 1, 2).reshape(image.shape)


@lowers("Tensor.real", "torch.real")
def real(trace: Trace, input: Any) -> Lazy:
    spectrum = _spectrum(trace, input)
    require(spectrum.inverted and spectrum.gain is not None)
    with torch.autocast(trace.device.type, enabled=False):
        values = trace.lazy(trace.inline(_filtered, spectrum.image, spectrum.gain, spectrum.frequencies))
    # In PyTorch it is a view of the complex tensor.
    strides = tuple(2 * stride for stride in input.stride())
    return Lazy(trace.graph, values.value, values.shape, strides, torch.float32, Recipe(torch.real, (input,)))
