"""Keeps deferred work in order when a model uses several CUDA streams, as hosts do to fetch offloaded weights.

Capture sees neither events nor waits, and launches work later than the model asked for it. So all of that work runs on
the stream on which the call began, and every other stream that the model has used then waits for it.
"""

import contextlib
from collections.abc import Iterator

import torch


class Streams:
    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._home = torch.cuda.current_stream(device)
        self._home_handle = self._home.cuda_stream
        self._others: set[torch.cuda.Stream] = set()

    def is_elsewhere(self) -> bool:
        return bool(torch._C._cuda_getCurrentRawStream(self._index) != self._home_handle)

    def meet_current(self) -> None:
        if (stream := torch.cuda.current_stream(self._index)) not in self._others:
            self._others.add(stream)
            stream.wait_stream(self._home)

    @contextlib.contextmanager
    def at_home(self) -> Iterator[None]:
        with torch.cuda.stream(self._home) if self.is_elsewhere() else contextlib.nullcontext():
            yield
        for stream in self._others:
            stream.wait_stream(self._home)
