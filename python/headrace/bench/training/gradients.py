"""The fidelity rule for a model's gradients, parameter by parameter."""

import math
from collections.abc import Mapping

import torch

from headrace.bench.fidelity import FLOAT32_LIMIT, LOW_PRECISION_FACTOR

Gradients = Mapping[str, torch.Tensor | None]

NEGLIGIBLE_PART = 1e-6
"""An error under this part of the whole gradient's norm passes too, since some gradients are only rounding noise."""


def gradients_of(model: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return {name: None if it.grad is None else it.grad.clone() for name, it in model.named_parameters()}


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    distance = float((a.to(b.dtype) - b).norm())
    return math.inf if math.isnan(distance) else distance


def worst_gradient(ours: Gradients, exact: Gradients, plain: Gradients | None = None) -> tuple[float, str]:
    """The largest error as a part of what the rule allows, and whose it is. `plain` is needed in 16 bits."""
    norms = {name: float(it.norm()) for name, it in exact.items() if it is not None}
    floor = NEGLIGIBLE_PART * math.hypot(*norms.values())
    worst = 0.0, ""
    for name, truth in exact.items():
        gradient, peer = ours[name], plain[name] if plain else None
        if truth is None or gradient is None:
            excess = 0 if truth is gradient else math.inf
        else:
            allowed = FLOAT32_LIMIT * norms[name] if peer is None else LOW_PRECISION_FACTOR * _distance(peer, truth)
            excess = _distance(gradient, truth) / max(allowed, floor)
        worst = max(worst, (excess, name))
    return worst
