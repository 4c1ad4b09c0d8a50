"""What one call of a block added to the graph, kept so that one just like it can add the same without its Python."""

import copy
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from headrace.capture import fingerprint
from headrace.capture.lazy import Lazy, UnsupportedError, require
from headrace.capture.placeholder import Placeholder
from headrace.capture.recorder import Recorder, host_random_state
from headrace.capture.region import Region, Span

_SCALARS = (types.NoneType, bool, int, str, torch.dtype, torch.device)


def _described(value: Any, tensors: dict[int, torch.Tensor]) -> object:
    """An argument as part of a key. Its tensors are added to `tensors`, by their id."""
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if kind is float:
        return value.hex()
    if kind in (tuple, list, dict):
        return kind, *[_described(item, tensors) for item in (value.items() if kind is dict else value)]
    require(isinstance(value, torch.Tensor) and (kind is Placeholder or not vars(value)))
    tensors[id(value)] = value
    return list(tensors).index(id(value))


class BlockCall:
    """All that a block's call can depend on. Raises UnsupportedError if that cannot be told."""

    def __init__(self, block: torch.nn.Module, arguments: object, region: Region, recorder: Recorder) -> None:
        require(not region.rebindings.pending and region.tracker is None and not torch.is_grad_enabled())
        self.region, self.recorder = region, recorder
        self._tensors: dict[int, torch.Tensor] = {}
        described = _described(arguments, self._tensors)
        lazies = [*map(region.lazy_so_far, self._tensors.values())]
        roots = [lazy.root or lazy for lazy in lazies]
        require(all(root.note is None for root in roots))
        if (sources_and_views := region.graph.with_their_sources([lazy.value for lazy in lazies])) is None:
            raise UnsupportedError
        self.sources, views = sources_and_views
        layouts = [
            (lazy.strides, lazy.offset, lazy is root, root.real is None, roots.index(root), type(tensor))
            for tensor, lazy, root in zip(self._tensors.values(), lazies, roots, strict=True)
        ]
        self.state = fingerprint.snapshot_block(block)
        require(self.state.opaque is None)
        self.slots = recorder.weight_slots(self.state.tensors)
        modes = (*fingerprint.modes(), *torch.overrides._get_current_function_mode_stack()[:-1])
        self.key = (region.graph, self.state.digest, described, views, *layouts, modes)

    def is_unchanged_in(self, later: "BlockCall") -> bool:
        """A write to an argument shows as another value."""
        return (
            (self.key, self.sources, self.slots) == (later.key, later.sources, later.slots)
            and self.state.addresses == later.state.addresses
            and list(self._tensors) == list(later._tensors)
        )


def _moved(lazies: Sequence[Lazy], values: range, shift: int) -> list[Lazy]:
    """Copies, with what they are views of, whose values are `shift` further on in the graph."""
    copies: dict[int, Lazy] = {}
    for result in lazies:
        lineage = [result]
        while lineage[-1].parent is not None:
            lineage.append(lineage[-1].parent)
        for lazy in reversed(lineage):
            if id(lazy) not in copies:
                require(lazy.value in values and lazy.real is None and lazy.note is None)
                twin = copies[id(lazy)] = copy.copy(lazy)
                twin._value += shift
                if lazy.parent is not None:
                    twin.parent, twin.root = copies[id(lazy.parent)], copies[id(lazy.root)]
    return [copies[id(lazy)] for lazy in lazies]


@dataclass(frozen=True)
class Fragment:
    span: Span
    sources: list[int]
    results: list[Lazy]
    is_tuple: bool
    native_ops: int
    anchors: object
    """Keeps alive the objects whose addresses are in the key under which it is filed."""

    def repeat(self, call: BlockCall) -> Any:
        """The result of a call with the same key."""
        shift = call.region.repeat(self.span, self.sources, call.sources, call.state, call.slots)
        call.recorder.native_ops += self.native_ops
        results = tuple(map(call.region.placeholder, _moved(self.results, self.span.values, shift)))
        return results if self.is_tuple else results[0]


class Recording:
    """Made just before a block's Python runs."""

    def __init__(self, call: BlockCall) -> None:
        # Its nodes would not tell such a weight from an argument.
        require(not call.region.reads_any(call.state.tensors))
        self._call = call
        self._mark = call.region.mark()
        self._native_ops = call.recorder.native_ops
        self._effects = self._effects_so_far()

    def _effects_so_far(self) -> object:
        return len(self._call.recorder.steps), host_random_state()

    def finish(self, after: BlockCall, result: Any) -> Fragment:
        """Raises UnsupportedError unless all that the block did was to compute new tensors from its own."""
        call, region = self._call, self._call.region
        require(call.is_unchanged_in(after) and self._effects == self._effects_so_far())
        span = region.span_since(self._mark, call.state.tensors)
        require(region.graph.reads_only(span.values.start, call.sources))
        results = result if type(result) is tuple else (result,)
        require(sorted(map(id, results)) == sorted(map(id, region.placeholders_since(self._mark))))
        # Copies, since the model may go on to write to the results.
        lazies = _moved([tensor._lazy for tensor in results], span.values, 0)
        native_ops = call.recorder.native_ops - self._native_ops
        return Fragment(span, call.sources, lazies, results is result, native_ops, call.state.anchors)
