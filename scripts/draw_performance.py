"""Draws docs/performance.svg from the tables of docs/performance.md, so that the two cannot disagree."""

import re
from pathlib import Path

from headrace.bench import chart

PAGE = Path(__file__).parent.parent / "docs/performance.md"
_MILLISECONDS = {"ms": 1, "s": 1000}


def draw_page(page: str) -> str:
    """Takes the rows that give times and a ratio. Each section opens with its hardware."""
    groups, captions = {}, []
    for name, hardware, body in re.findall(r"^## ([^\n]+)\n\n([^\n]+)(.*?)(?=^## |\Z)", page, re.M | re.S):
        for table in re.findall(r"(?:^\|.*\n)+", body, re.M):
            heading, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
            for cells in (dict(zip(heading, row, strict=True)) for row in rows):
                found = {side: re.fullmatch(r"([\d,.]+) (m?s)", cells.get(side, "")) for side in chart.SIDES}
                times = {side: float(it[1].replace(",", "")) * _MILLISECONDS[it[2]] for side, it in found.items() if it}
                if times and cells.get("Ratio"):
                    groups[f"{name}: {cells['Work']}"] = times
                    captions.append(f"{name}: {hardware}")
    return chart.draw(groups, "\n".join(dict.fromkeys(captions)))


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(draw_page(PAGE.read_text()))
