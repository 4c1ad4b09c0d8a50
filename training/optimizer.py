"""Muon for weight matrices and Adam for the rest, in few enough launches for a small model.

The model computes in bfloat16 and the optimizer keeps float32 masters. Its own arithmetic is replayed
from a CUDA graph, since these models are far too small to hide launch costs.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

_MUON_RATE = 0.01
_MUON_DECAY = 0.1
_ADAM_RATE = 0.002
_NARROWEST_MATRIX = 32


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Moves every singular value of [count, rows, columns] near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    x: Tensor = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class _Group:
    """Parameters that are updated together, as one flat float32 tensor."""

    def __init__(self, parameters: list[nn.Parameter], matrix_shape: tuple[int, int] | None):
        self.parameters = parameters
        self.matrix_shape = matrix_shape
        self.master = torch.cat([parameter.detach().flatten() for parameter in parameters])
        pieces = self.master.split([parameter.numel() for parameter in parameters])
        self.views = [piece.view_as(like) for piece, like in zip(pieces, parameters, strict=True)]
        self.momentum = torch.zeros_like(self.master)
        self.variance = torch.zeros_like(self.master)
        self.gradient = torch.zeros_like(self.master)

    def gather(self) -> None:
        gradients = [p.grad if p.grad is not None else torch.zeros_like(p) for p in self.parameters]
        self.gradient.copy_(torch.cat([piece.flatten() for piece in gradients]))

    def update(self, rate_scale: Tensor) -> None:
        gradient = self.gradient
        if self.matrix_shape is None:
            # The schedule's warm-up stands in for Adam's bias correction.
            self.momentum.lerp_(gradient, 0.1)
            self.variance.lerp_(gradient.square(), 0.01)
            step = _ADAM_RATE * self.momentum / (self.variance.sqrt() + 1e-10)
        else:
            rows, columns = self.matrix_shape
            self.momentum.lerp_(gradient, 0.07)
            direction = _orthogonalize(gradient.lerp(self.momentum, 0.93).view(-1, rows, columns))
            direction = direction.flatten().float() * max(1, rows / columns) ** 0.5
            step = _MUON_RATE * (direction + _MUON_DECAY * self.master)
        self.master.sub_(step * rate_scale)
        torch._foreach_copy_(list(self.parameters), self.views)


class Optimizer:
    """Takes a float32 model and leaves it in bfloat16 until `finish`."""

    def __init__(self, model: nn.Module):
        by_shape: dict[tuple[int, int] | None, list[nn.Parameter]] = defaultdict(list)
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                shape = (len(parameter), parameter[0].numel())
                is_matrix = min(shape) >= _NARROWEST_MATRIX and not isinstance(module, nn.Embedding)
                by_shape[shape if is_matrix else None].append(parameter)
        self._groups = [_Group(parameters, shape) for shape, parameters in by_shape.items()]
        self._model = model.bfloat16()
        self.rate_scale = torch.zeros((), device=self._groups[0].master.device)
        self._graph = None
        if self.rate_scale.is_cuda:
            self._update()  # Sets the libraries up. With no gradient and no rate, it changes nothing.
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._update()

    def _update(self) -> None:
        with torch.no_grad():
            for group in self._groups:
                group.update(self.rate_scale)

    def step(self, loss: Tensor) -> Tensor:
        """Takes one step down `loss`, and returns its value."""
        loss.backward()
        for group in self._groups:
            group.gather()
        if self._graph is None:
            self._update()
        else:
            self._graph.replay()
        self._model.zero_grad()
        return loss.detach()

    def finish(self) -> None:
        """Freezes the model, with the masters as its float16 weights."""
        self._model.half().requires_grad_(False)
        for group in self._groups:
            torch._foreach_copy_(list(group.parameters), group.views)
