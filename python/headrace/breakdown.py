"""Where the engine's time went, kernel by kernel: as a table, and as a trace that Perfetto opens."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

KINDS = ("product", "convolution", "attention", "other")
_LISTED_KERNELS = 25


class Launch(NamedTuple):
    kernel: str
    operands: str
    seconds: float
    kind: str
    """One of KINDS."""
    dtype: str
    flops: int
    """By the op's definition, so Winograd's savings show as a higher rate. Zero for the kind "other"."""
    bytes: int
    """Of reading each operand and writing the result once."""


@dataclass(repr=False)
class Breakdown:
    launches: list[Launch] = field(default_factory=list)
    """In the order in which they ran."""
    ceiling_flops_per_second: float = 0.0
    """PyTorch's rate on a large product, in the dtype that did most of the arithmetic. Zero if unknown."""
    ceiling_bytes_per_second: float = 0.0
    """And on a large copy. An operand that fits in the cache can be read faster."""

    @classmethod
    def total(cls, parts: Iterable["Breakdown"]) -> "Breakdown":
        total = cls()
        for part in parts:
            total.launches += part.launches
            total.ceiling_flops_per_second = max(total.ceiling_flops_per_second, part.ceiling_flops_per_second)
            total.ceiling_bytes_per_second = max(total.ceiling_bytes_per_second, part.ceiling_bytes_per_second)
        return total

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches)

    def share(self, kind: str) -> float:
        """The part of the time that went to one of KINDS."""
        return sum(it.seconds for it in self.launches if it.kind == kind) / (self.seconds or 1)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the launches end to end, in Chrome's trace format, which ui.perfetto.dev opens."""
        Path(path).write_text(json.dumps({"traceEvents": self.trace_events("Headrace", 1)}))

    def trace_events(self, title: str, track: int) -> list[dict[str, object]]:
        place = {"pid": track, "tid": track}
        events: list[dict[str, object]] = [{"ph": "M", "name": "process_name", "args": {"name": title}, **place}]
        start_ns = 0
        for launch in self.launches:
            details = {"operands": launch.operands, "rate": self._rate([launch])[0]}
            # Whole nanoseconds, so that no slice seems to overlap the next.
            length_ns = round(launch.seconds * 1e9)
            span = {"ph": "X", "ts": start_ns / 1e3, "dur": length_ns / 1e3}
            events.append({"name": launch.kernel, "cat": launch.kind, "args": details, **span, **place})
            start_ns += length_ns + 1
        return events

    def _rate(self, launches: list[Launch]) -> tuple[str, str]:
        """Of arithmetic or of memory, whichever is nearer its ceiling, and how near."""
        seconds = sum(it.seconds for it in launches) or float("inf")
        flops, size = sum(it.flops for it in launches) / seconds, sum(it.bytes for it in launches) / seconds
        arithmetic, memory = f"{flops / 1e12:.3g} TFLOP/s", f"{size / 1e9:,.0f} GB/s"
        if not (self.ceiling_flops_per_second and self.ceiling_bytes_per_second):
            return arithmetic if flops else memory, "-"
        part, rate = max(
            (flops / self.ceiling_flops_per_second, arithmetic), (size / self.ceiling_bytes_per_second, memory)
        )
        return rate, f"{part:.0%}"

    def __repr__(self) -> str:
        by_kernel = defaultdict(list)
        for launch in self.launches:
            by_kernel[launch.kernel].append(launch)
        groups = sorted(by_kernel.items(), key=lambda group: -sum(it.seconds for it in group[1]))
        if rest := groups[_LISTED_KERNELS:]:
            groups[_LISTED_KERNELS:] = [(f"{len(rest)} more", [it for _, group in rest for it in group])]
        groups += [(f"all: {kind}", [it for it in self.launches if it.kind == kind]) for kind in KINDS]
        total_seconds = self.seconds or 1
        rows = [["kernel", "launches", "ms", "share", "rate", "of ceiling"]]
        for name, group in filter(lambda group: group[1], [*groups, ("all", self.launches)]):
            seconds = sum(it.seconds for it in group)
            rows.append([name, str(len(group)), f"{1e3 * seconds:.3f}", f"{seconds / total_seconds:.1%}"])
            rows[-1] += self._rate(group)
        lines = aligned(rows)
        if rate := self.ceiling_flops_per_second:
            floor_ms = 1e3 * sum(it.flops for it in self.launches) / rate
            lines.append(
                f"Ceilings: {rate / 1e12:.3g} TFLOP/s and {self.ceiling_bytes_per_second / 1e9:,.0f} GB/s. "
                f"At that rate the arithmetic alone takes {floor_ms:.3f} ms"
            )
        return "\n".join(lines)


def aligned(rows: list[list[str]]) -> list[str]:
    """A table's lines, with names on the left and numbers on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
