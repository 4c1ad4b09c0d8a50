"""What `headrace.report` returns."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from headrace.breakdown import Breakdown, aligned
from headrace.sizes import format_bytes

_COUNTS = ("calls", "captures", "replays", "plans", "native_ops", "plain_calls")
_WEIGHTS = ("device_weight_bytes", "host_weight_bytes", "pinned_bytes", "streamed_bytes")
_PEAKS = (
    "peak_bytes",
    "host_activation_bytes",
    "spilled_bytes",
    "recomputed_stretches",
    "inside_seconds",
    "outside_seconds",
)
_TABLES = ("fallback_ops", "kernels", "notes")


@dataclass(repr=False)
class Report:
    """What the engine has done for a model, or for all the models of a pipeline, since `accelerate`."""

    backend: str = ""
    """"cpu", "cuda" or "vulkan"."""
    hardware: str = ""
    calls: int = 0
    """Calls that the engine ran: captures and replays."""
    captures: int = 0
    """Calls that ran the model's Python."""
    replays: int = 0
    """Calls that skipped it."""
    plans: int = 0
    native_ops: int = 0
    """PyTorch functions that the engine ran itself, over all calls."""
    plain_calls: int = 0
    """Calls left wholly to PyTorch."""
    graph_launches: int = 0
    """Runs of a plan as a CUDA graph."""
    split_ops: int = 0
    """Ops computed strip by strip to keep the budget, over all calls."""
    peak_bytes: int = 0
    """The most that one plan held: working memory, and on a GPU the weights too, under a budget every model's."""
    device_weight_bytes: int = 0
    """Under a budget on a GPU, or once it was found full, the weights that are there now."""
    host_weight_bytes: int = 0
    """And those that wait on the host."""
    pinned_bytes: int = 0
    """Host memory held for weights, with what is kept for those that are back on the GPU."""
    streamed_bytes: int = 0
    """Weights fetched from the host while kernels ran, over all calls."""
    offloaded_bytes: int = 0
    """Activations written to the host, over all calls."""
    host_activation_bytes: int = 0
    """The most host memory that one plan held for them."""
    spilled_bytes: int = 0
    """With the spilling allocator on, the most that the whole process's tensors have taken of the host."""
    backward_passes: int = 0
    """Of native regions."""
    recomputed_stretches: int = 0
    """The most stretches of one forward pass that its backward pass computes again, to save memory."""
    inside_seconds: float = 0.0
    """Since the first backward pass, the device's time in the calls and backward passes of every accelerated model."""
    outside_seconds: float = 0.0
    """And between them: data, loss, optimizer and plain models."""
    fallback_ops: Counter[str] = field(default_factory=Counter)
    """Functions that PyTorch ran between native regions, and how often."""
    fallback_reasons: dict[str, str] = field(default_factory=dict)
    """Why, for each of them."""
    kernels: Counter[str] = field(default_factory=Counter)
    """Launches of each of the engine's kernels."""
    notes: Counter[str] = field(default_factory=Counter)
    """Why calls ran plain or cannot be replayed, and how many."""
    breakdown: Breakdown = field(default_factory=Breakdown)
    """The kernels' times in the last `headrace.profiling` block that called the model."""
    models: dict[str, "Report"] = field(default_factory=dict)
    """The same for each model."""

    @classmethod
    def total(cls, models: Mapping[str, "Report"]) -> "Report":
        total = cls(breakdown=Breakdown.total(part.breakdown for part in models.values()))
        for part in models.values():
            for name in (
                *_COUNTS,
                *_TABLES,
                *_WEIGHTS,
                "graph_launches",
                "split_ops",
                "offloaded_bytes",
                "backward_passes",
            ):
                setattr(total, name, getattr(total, name) + getattr(part, name))
            total.fallback_reasons |= part.fallback_reasons
            for name in _PEAKS:
                setattr(total, name, max(getattr(total, name), getattr(part, name)))
        total.backend = ", ".join(sorted({part.backend for part in models.values()} - {""}))
        total.hardware = ", ".join(sorted({part.hardware for part in models.values()} - {""}))
        if len(models) > 1:
            total.models = {name: cls.total({name: part}) for name, part in models.items()}
        return total

    def __repr__(self) -> str:
        parts = {**self.models, "total": self}
        rows = [["model", *(name.replace("_", " ") for name in _COUNTS), "fallback ops", "peak memory"]]
        for name, part in parts.items():
            counts = [*(getattr(part, count) for count in _COUNTS), part.fallback_ops.total()]
            rows.append([name, *map(str, counts), format_bytes(part.peak_bytes)])
        lines = [f"Headrace on {self.hardware or self.backend or 'no device yet'}", *aligned(rows)]
        for name, part in (self.models or {"model": self}).items():
            if part.device_weight_bytes or part.host_weight_bytes:
                device, host, pinned, streamed = (format_bytes(getattr(part, count)) for count in _WEIGHTS)
                lines.append(f"{name}: {device} of weights on the GPU and {host} on the host, with {pinned} pinned")
                lines += [f"{name}: {streamed} of weights were streamed"] if part.streamed_bytes else []
            if part.split_ops:
                lines.append(f"{name}: {part.split_ops} ops were split to fit in memory")
            if part.offloaded_bytes:
                written, held = format_bytes(part.offloaded_bytes), format_bytes(part.host_activation_bytes)
                lines.append(f"{name}: {written} of activations were kept on the host, at most {held} at a time")
            if part.backward_passes:
                again = f", computing {part.recomputed_stretches} stretches again" if part.recomputed_stretches else ""
                lines.append(f"{name}: {part.backward_passes} backward passes{again}")
            for op, count in part.fallback_ops.most_common():
                reason = f": {part.fallback_reasons[op]}" if op in part.fallback_reasons else ""
                lines.append(f"{name}: {op} ran in PyTorch ({count}x){reason}")
            lines += [f"{name}: {note} ({count}x)" for note, count in part.notes.most_common()]
        if seconds := self.inside_seconds + self.outside_seconds:
            outside = f"{self.outside_seconds:.1f} s ({self.outside_seconds / seconds:.0%})"
            lines.append(f"Training has spent {self.inside_seconds:.1f} s in Headrace and {outside} outside it")
        if self.spilled_bytes:
            lines.append(f"PyTorch's tensors have spilled to the host, at most {format_bytes(self.spilled_bytes)}")
        if self.breakdown.launches:
            lines += ["", repr(self.breakdown)]
        return "\n".join(lines)
