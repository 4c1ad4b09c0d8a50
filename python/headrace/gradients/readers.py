"""Keeps a model's own writes in place from spoiling the inputs of its earlier regions, which backward may read."""

import weakref
from collections.abc import Iterable

import torch

from headrace.gradients.passes import Pass


class Readers:
    """The forward passes of one traced call. A call that writes in PyTorch is never replayed."""

    def __init__(self) -> None:
        self._unlisted: list[weakref.ref[Pass]] = []
        self._by_storage: dict[int, list[tuple[weakref.ref[Pass], int]]] = {}

    def add(self, reader: Pass) -> None:
        self._unlisted.append(weakref.ref(reader))

    def before_write(self, targets: Iterable[torch.Tensor]) -> None:
        while self._unlisted:
            reference = self._unlisted.pop()
            for index, tensor in reader.inputs() if (reader := reference()) else ():
                self._by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append((reference, index))
        for target in (it for it in targets if self._by_storage and torch._C._has_storage(it)):
            for reference, index in self._by_storage.pop(target.untyped_storage().data_ptr(), ()):
                if reader := reference():
                    reader.keep_copy(index)
