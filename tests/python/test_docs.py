"""The manual's examples run, its commands parse, its links lead somewhere, and what it quotes exists."""

import functools
import itertools
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import diffusers
import onnx
import pytest
import safetensors.torch
import torch

import headrace
import onnx_helpers
import tiny_kokoro
from changes import lora
from headrace import embedded
from headrace.bench.catalogue import ROWS
from headrace.cli import make_parser
from headrace.programs import NO_FP8_NOTE
from headrace.vulkan import adapters
from tiny_voices import write_piper

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "tests/README.md", ROOT / "comfyui/README.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Excerpt(NamedTuple):
    page: Path
    line: int
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks(*languages):
    for page in MANUAL:
        text = page.read_text()
        for match in FENCED.finditer(text):
            if match[1] in languages:
                yield Excerpt(page, text.count("\n", 0, match.start(2)) + 1, match[2])


def prose(page):
    return FENCED.sub("", page.read_text())


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def small_pipelines(monkeypatch):
    """The embedded model stands for every one on the hub, and paints small pictures in two steps."""
    load, paint = diffusers.DiffusionPipeline.from_pretrained, diffusers.StableDiffusionPipeline.__call__

    @functools.wraps(paint)
    def paint_less(pipe, *args, **settings):
        return paint(pipe, *args, **settings | {"width": 64, "height": 64, "num_inference_steps": 2})

    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda _, **how: load(embedded.FOLDER, **how))
    monkeypatch.setattr(diffusers.StableDiffusionPipeline, "__call__", paint_less)
    return lambda: load(embedded.FOLDER, torch_dtype=torch.float32)


@pytest.fixture
def readers_files(small_pipelines, monkeypatch, tmp_path):
    """Returns a function that provides, in a new working folder, whatever an example names."""

    def provide(code):
        if file := re.search(r'"(\w+\.safetensors)"', code):
            safetensors.torch.save_file(lora(small_pipelines(), 1), file[1])
        if file := re.search(r'"(\w+\.onnx)"', code):
            onnx.save(
                onnx_helpers.parse("(float[n, 3, h, w] input) => (float[n, 3, h, w] y) { y = Relu(input) }"), file[1]
            )
        if "Voice(" in code:
            voices = tmp_path / "models--rhasspy--piper-voices/snapshots/0"
            write_piper(voices / "en/en_US/ljspeech/medium", "en_US-ljspeech-medium")
        if "kokoro" in code:
            tiny_kokoro.package(monkeypatch, tmp_path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    yield provide
    torch.compiler.reset()


@pytest.mark.filterwarnings("error::headrace.HeadraceWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("example", list(blocks("python")), ids=str)
def test_example_runs_on_the_engine(example, small_pipelines, readers_files):
    """On the CPU. A page's first example stands alone; others, and the README's, are given an accelerated `pipe`."""
    if 'device="vulkan"' in example.text and not adapters.best_gpu():
        pytest.skip("needs a GPU with a Vulkan driver")
    if 'precision="fp8"' in example.text:
        warnings.filterwarnings("ignore", f"Headrace: {NO_FP8_NOTE}")
    if "spill.enable" in example.text:
        # It replaces the allocator of the whole process.
        assert subprocess.run([sys.executable, "-c", example.text]).returncode == 0
        return
    names = {}
    if example.page == MANUAL[0] or example != next(it for it in blocks("python") if it.page == example.page):
        names = {"headrace": headrace, "torch": torch}
        if "pipe" in example.text:
            names["pipe"] = headrace.accelerate(small_pipelines())
    readers_files(example.text)
    code = "\n" * (example.line - 1) + example.text.replace('"cuda"', '"cpu"')
    exec(compile(code, example.page, "exec"), names)
    if "pipe" in names:
        report = headrace.report(names["pipe"])
        assert (report.plain_calls, report.fallback_ops) == (0, {})


def commands():
    """The arguments of each `headrace` and `./run` in a shell block, and of each `headrace bench` in the text."""
    lines = [
        Excerpt(block.page, block.line + offset, line)
        for block in blocks("sh", "bash")
        for offset, line in enumerate(block.text.replace("\\\n", " ").splitlines())
    ]
    for page in MANUAL:
        text = page.read_text()
        for match in re.finditer(r"`(headrace bench [a-z][^`]*)`", text):
            lines.append(Excerpt(page, text.count("\n", 0, match.start()) + 1, match[1]))
    for line in lines:
        words = shlex.split(line.text, comments=True)
        for _, command in itertools.groupby(words, lambda word: word in ("|", "&&", ">", "<")):
            program, *arguments = [*itertools.dropwhile(re.compile(r"\w+=").match, command)] or [""]
            if program == "./run" or Path(program).name == "headrace":
                yield pytest.param(arguments or ["demo"], id=str(line))


@pytest.mark.parametrize("arguments", list(commands()))
def test_command_parses(arguments, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for file in filter(re.compile(r"\w+\.(csv|jsonl|txt|png)").fullmatch, arguments):
        Path(file).touch()
    options = make_parser().parse_args(arguments)
    assert options.run.__module__ == f"headrace.cli.{arguments[0]}"
    assert set(getattr(options, "rows", ())) <= {name for row in ROWS for name in (row.name, row.device)}


def links_of(page):
    """Each relative link's file and anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [MANUAL[0]]
    for page in reached:
        reached += {file for file, _ in links_of(page) if file in MANUAL and file not in reached}
    assert set(reached) == set(MANUAL)


def test_messages_that_troubleshooting_quotes_are_in_the_source():
    files = [*ROOT.glob("python/headrace/**/*.py"), *ROOT.glob("src/**/*.cpp")]
    # A long message is written as several literals, on successive lines.
    source = re.sub(r'"\s*\n\s*f?"', "", "\n".join(file.read_text() for file in files))
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.+?)`", cell)]
    assert quotes
    assert [it for it in quotes if not re.search(".*".join(map(re.escape, it.split(" … "))), source)] == []


def test_tests_that_the_readme_of_the_tests_names_exist():
    """`::name` alone is in the file that was named last."""
    named, file, missing = re.findall(r"`([\w./]*)::(\w+)`", (ROOT / "tests/README.md").read_text()), None, []
    for file_name, test in named:
        (file,) = (ROOT / "tests").rglob(file_name) if file_name else [file]
        if not re.search(rf"^def {test}\(|^TEST\w*\((\w+, )?{test}[,)]", file.read_text(), re.MULTILINE):
            missing.append(f"{file.name}::{test}")
    assert named
    assert missing == []
