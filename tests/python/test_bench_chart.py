"""The chart of `headrace bench`, and the one in the docs."""

import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

from headrace.bench import chart

ROOT = Path(__file__).parents[2]


def test_bars_are_to_scale_within_a_group_and_say_their_times():
    groups = {"a <step> & more": {"Headrace": 5.0, "Plain": 20.0}, "decode": {"Compiled": 1500.0, "Headrace": 3000.0}}
    drawing = ElementTree.fromstring(chart.draw(groups, "a card"))
    lengths = [float(bar.get("width")) for bar in drawing.findall("{*}rect[@x]")]
    assert [length / lengths[0] for length in lengths] == pytest.approx([1, 0.25, 0.5, 1])
    texts = [text.text for text in drawing.findall("{*}text")]
    assert texts[:5] == ["a <step> & more", "Plain", "20.0 ms", "Headrace", "5.0 ms"]
    assert {"1.50 s", "a card"} <= set(texts)


def test_only_times_against_another_side_are_drawn():
    assert chart.times_in({"plain_ms": 2, "headrace_ms": 1, "floor_ms": 0.5}) == {"Plain": 2, "Headrace": 1}
    assert chart.times_in({"headrace_ms": 1, "floor_ms": 0.5}) == {}
    assert chart.times_in({"plain_ms": 2, "headrace_ms": -1}) == {}


def test_the_chart_in_the_docs_shows_the_figures_of_its_page():
    draw_page = runpy.run_path(ROOT / "scripts/draw_performance.py")["draw_page"]
    drawing = draw_page((ROOT / "docs/performance.md").read_text())
    assert ">Headrace<" in drawing
    assert (ROOT / "docs/performance.svg").read_text() == drawing, "run `python scripts/draw_performance.py`"
