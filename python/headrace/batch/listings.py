"""The manifest and the contact sheet. Both are written from the ledger, an entry at a time."""

import csv
import html
import io
import re
from collections.abc import Iterator
from itertools import count, islice
from urllib.parse import quote

from headrace.batch.jobs import SETTINGS_OF
from headrace.batch.ledger import Entry, Ledger
from headrace.cli.output import replacing, write_atomically

MANIFEST = "manifest.csv"
SHEET = "index.html"
PICTURES_ON_A_PAGE = 500

_PAGE = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>Contact sheet, page {number}</title>
<style>
  body {{ font: 14px sans-serif; color-scheme: light dark }}
  main {{ display: grid; gap: 1em; grid-template-columns: repeat(auto-fill, minmax(224px, 1fr)) }}
  figure {{ margin: 0; overflow-wrap: anywhere }}
  img {{ width: 100%; aspect-ratio: 1; object-fit: contain }}
</style>
<main>
{figures}
</main>
<nav>{links}</nav>
</html>
"""


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts as a formula does, also after a semicolon if it splits there."""
    if isinstance(value, list):
        return "x".join(map(str, value))
    if not isinstance(value, str):
        return value
    return re.sub(r"""(^|[;\t\n])(?=[\s"]*[-=+@])""", r"\1'", value)


def write_manifest(ledger: Ledger, kind: str) -> None:
    ledger.claim(MANIFEST)
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    with replacing(ledger.folder / MANIFEST) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        writer = csv.writer(text)
        writer.writerow(["line", "status", "file", "prompt", *SETTINGS_OF[kind], "error"])
        for entry in ledger.entries():
            settings = map(entry.settings.get, SETTINGS_OF[kind])
            writer.writerow(map(_cell, [entry.line, entry.status, entry.file, entry.prompt, *settings, entry.error]))
        text.detach()


def _figure(entry: Entry) -> str:
    link, caption = quote(entry.file), html.escape(f"{entry.line}: {entry.prompt} (seed {entry.settings['seed']})")
    picture = f'<a href="{link}"><img src="{link}" alt="" loading="lazy"></a>'
    return f"<figure>{picture}<figcaption>{caption}</figcaption></figure>"


def _page_name(number: int) -> str:
    return SHEET if number == 1 else f"index-{number}.html"


def write_contact_sheet(ledger: Ledger) -> None:
    figures: Iterator[str] = (_figure(entry) for entry in ledger.entries() if entry.file)
    page = list(islice(figures, PICTURES_ON_A_PAGE))
    for number in count(1):
        following = list(islice(figures, PICTURES_ON_A_PAGE))
        neighbours = {"Previous": number - 1, "Next": number + 1 if following else 0}
        links = " ".join(f'<a href="{_page_name(it)}">{word}</a>' for word, it in neighbours.items() if it)
        content = _PAGE.format(number=number, figures="\n".join(page), links=links)
        if not ledger.is_in_the_way(_page_name(number)):
            ledger.claim(_page_name(number))
            write_atomically(ledger.folder / _page_name(number), content.encode())
        if not (page := following):
            return
