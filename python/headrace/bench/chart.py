"""A bar chart of times, as SVG."""

from collections.abc import Mapping
from html import escape

Times = Mapping[str, float]
"""Milliseconds for each side, by its name in SIDES."""

SIDES = {"Plain": "#b4b9c0", "Graphed": "#868e98", "Compiled": "#d9822b", "Headrace": "#1f6fc5"}
"""With their colours, in the order in which they are drawn."""

_WIDTH = 640
_MARGIN = 12
_BAR_START, _LONGEST_BAR, _BAR_HEIGHT = 84, 470, 13
_LINE, _GAP = 18, 10


def times_in(measurements: Mapping[str, float]) -> Times:
    """Empty unless Headrace was timed against another side."""
    times = {side: measurements[key] for side in SIDES if (key := f"{side.lower()}_ms") in measurements}
    return times if "Headrace" in times and len(times) > 1 and min(times.values()) > 0 else {}


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(text)}</text>'


def _duration(milliseconds: float) -> str:
    return f"{milliseconds:.1f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.2f} s"


def draw(groups: Mapping[str, Times], caption: str) -> str:
    """A titled group of bars for each piece of work. Each has its own scale, since they differ a thousandfold."""
    shapes, y = [], _MARGIN
    for title, times in groups.items():
        shapes.append(_text(_MARGIN, y + 12, title, ' font-weight="bold"'))
        y += _LINE
        for side in filter(times.__contains__, SIDES):
            length = _LONGEST_BAR * times[side] / max(times.values())
            shapes += [
                _text(_MARGIN, y + 11, side),
                f'<rect x="{_BAR_START}" y="{y}" width="{length:.1f}" height="{_BAR_HEIGHT}" fill="{SIDES[side]}"/>',
                _text(_BAR_START + length + 6, y + 11, _duration(times[side])),
            ]
            y += _LINE
        y += _GAP
    for line in ("Shorter is faster. Each group has its own scale.", *caption.splitlines()):
        shapes.append(_text(_MARGIN, y + 11, line, ' fill="#59636e"'))
        y += _LINE
    size = f'width="{_WIDTH}" height="{y + _MARGIN}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
