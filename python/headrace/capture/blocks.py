"""Runs the Python of one block of each kind, where a model has many alike: SDXL has 70 transformer blocks.

It is replay on a small scale, within one capture. A block whose fingerprint and arguments are those of an earlier one
gets a copy of that one's nodes, on its own weights. Blocks could still differ by a global counter, a table of their
ids or a patch that comes and goes, so this is done only while all the code belongs to libraries with no such habit.
"""

import contextlib
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from headrace import _core, hosts
from headrace.capture.fragments import BlockCall, Fragment, Recording
from headrace.capture.lazy import UnsupportedError, require
from headrace.capture.recorder import Recorder
from headrace.capture.region import Region

# Where `Module.compile` puts its function: it is called in the module's place, and left out of copies and pickles.
_HOME = "_compiled_call_impl"

_HoldRegion = Callable[[], contextlib.AbstractContextManager[Region]]


class _ThreadState(threading.local):
    call: Callable[..., Any] | None = None


_thread = _ThreadState()


def _blocks_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The members of the innermost lists of modules of one class."""
    members = [it for it in module._modules.values() if it is not None and it._modules]
    is_stack = isinstance(module, torch.nn.ModuleList) and len(members) > 1 and len(set(map(type, members))) == 1
    found: list[torch.nn.Module] = []
    for member in members:
        found += _blocks_in(member)
        if is_stack and not found:
            return members
    return found


def _call(reference: weakref.ref[torch.nn.Module], /, *args: Any, **kwargs: Any) -> Any:
    block: Any = reference()
    return block._call_impl(*args, **kwargs) if _thread.call is None else _thread.call(block, args, kwargs)


class Blocks:
    def __init__(self, model: torch.nn.Module, recorder: Recorder, outermost: types.CodeType) -> None:
        """`outermost` is the code that calls the model."""
        self.is_recording = False
        self._model, self._recorder, self._outermost = model, recorder, outermost
        self._fragments: dict[object, Fragment] = {}
        self._is_on = recorder.may_repeat_blocks()

    @contextlib.contextmanager
    def intercepted(self, hold_region: _HoldRegion) -> Iterator[None]:
        """Whatever Ctrl-C leaves of this passes calls on."""
        blocks = _blocks_in(self._model) if self._is_on else []
        blocks = [block for block in blocks if isinstance(vars(block).get(_HOME), _core.Overlay | None)]
        try:
            _thread.call = functools.partial(self._call, hold_region)
            for block in blocks:
                vars(block)[_HOME] = _core.Overlay(functools.partial(_call, weakref.ref(block)))
            yield
        finally:
            _thread.call = None
            for block in blocks:
                vars(block).pop(_HOME, None)

    def check_callers(self) -> None:
        """Hosts also replace a library's global functions, which no fingerprint shows."""
        frame: types.FrameType | None = sys._getframe(1)
        while self._is_on and frame is not None and frame.f_code is not self._outermost:
            self._is_on = hosts.is_library_code(frame.f_code)
            frame = frame.f_back
        self._is_on = self._is_on and frame is not None

    def _call(
        self, hold_region: _HoldRegion, block: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.check_callers()
        recording = None
        with contextlib.suppress(UnsupportedError), hold_region() as region:
            call = self._described(block, (args, kwargs), region)
            if fragment := self._fragments.get(call.key):
                return fragment.repeat(call)
            recording = Recording(call)
        if recording is None:
            return block._call_impl(*args, **kwargs)
        try:
            self.is_recording = True
            result = block._call_impl(*args, **kwargs)
        finally:
            self.is_recording = False
        with contextlib.suppress(UnsupportedError), hold_region() as region:
            self._fragments[call.key] = recording.finish(self._described(block, (args, kwargs), region), result)
        return result

    def _described(self, block: torch.nn.Module, arguments: object, region: Region) -> BlockCall:
        require(self._is_on and not self.is_recording and self._recorder.obstacle is None)
        call = BlockCall(block, arguments, region, self._recorder)
        # Each block's fingerprint would be the whole model's.
        self._is_on = not call.state.shares(self._model)
        return call
