"""`torch.compile(backend="headrace")`. Dynamo's graph calls torch functions, so it is captured like any model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace.obstacles import obstacle, warn_once
from headrace.reporting import Report

_SIGNS_OF_COMPILING = ("_orig_mod", "_torchdynamo_orig_callable", "_compiled_call_impl")

REPORT = Report()
"""Of all compiled graphs together, since Dynamo does not say which model one came from."""


class CompiledGraph(torch.nn.Module):
    """Hides the graph's nodes from the fingerprint: they never change, and Dynamo's guards cover the model."""

    _fingerprint_attributes = ("constants",)

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph
        self.constants = [*graph.children(), *graph.parameters(), *graph.buffers()]
        self.constants += [value for value in vars(graph).values() if isinstance(value, torch.Tensor)]


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[object], **_settings: object
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, and mean nothing here."""
    if reason := obstacle():
        warn_once(reason)
        return graph.forward
    from headrace.programs import Policy
    from headrace.runner import Runner

    runner = Runner(CompiledGraph(graph), Policy(), replay=True, report=REPORT)

    def run(*args: Any) -> Any:
        return runner.call("forward", graph.forward, args, {})

    return run


def is_compiled(target: object) -> bool:
    """What `torch.compile` returns, for a module or a function, or a module after its `compile` method."""
    return any(getattr(target, name, None) is not None for name in _SIGNS_OF_COMPILING)
