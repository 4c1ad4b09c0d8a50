"""A plan on a Vulkan device, run on tensors that are elsewhere."""

import contextlib
from collections import Counter
from collections.abc import Sequence

from headrace import _core
from headrace.devices import TorchOutOfMemoryError
from headrace.errors import OutOfMemoryError, OutOfRangeError
from headrace.plans import Plan
from headrace.vulkan.copies import Copies
from headrace.vulkan.foreign import Traffic


class MirroredPlan:
    def __init__(self, plan: Plan, graph: _core.Graph, copies: Copies) -> None:
        self._plan = plan
        self._graph = graph
        self._copies = copies

    @property
    def kernels(self) -> Counter[str]:
        return self._plan.kernels

    def widened(self) -> "MirroredPlan":
        return MirroredPlan(self._plan.widened(), self._graph, self._copies)

    def release(self) -> None:
        self._plan.release()

    def launch(
        self, inputs: Sequence[int], outputs: Sequence[int], numbers: Sequence[float], _weight_bytes: int
    ) -> None:
        """Returns when the outputs are written."""
        copies, mirror = self._copies, self._copies.mirror
        with copies.in_use():
            copies.make_room(self._graph, inputs)
            if copies.home.type == "cpu":
                self._run_in_what_room_there_is(inputs, numbers)
                mirror.fetch(outputs)
                return
            loose = mirror.loose_inputs(self._graph, inputs)
            traffic = Traffic(copies.home, inputs, loose, mirror.output_bytes(self._graph))
            self._run_in_what_room_there_is(traffic.inputs, numbers)
            mirror.fetch(traffic.outputs)
            traffic.deliver(outputs)

    def _run_in_what_room_there_is(self, inputs: Sequence[int], numbers: Sequence[float]) -> None:
        while True:
            with contextlib.suppress(OutOfMemoryError):
                return self._run(inputs, numbers)
            if not self._copies.evict_another():
                break
        try:
            with self._copies.on_the_host(self._graph):
                return self._run(inputs, numbers)
        except OutOfMemoryError as error:
            raise TorchOutOfMemoryError(*error.args) from None

    def _run(self, inputs: Sequence[int], numbers: Sequence[float]) -> None:
        """The weights are checked while the device works. If one has changed unseen, the work is done again."""
        arguments = (*self._copies.mirror.bring(self._graph, inputs), numbers, self._copies.device_bytes())
        try:
            self._plan.launch(*arguments)
            is_stale = self._copies.renew_changed()
        except OutOfRangeError:
            if not (is_stale := self._copies.renew_changed()):
                raise
        if is_stale:
            self._plan.launch(*arguments)
