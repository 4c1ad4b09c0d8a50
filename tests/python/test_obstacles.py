"""Beside a torch or diffusers that Headrace cannot use, or with no extension: one message, and programs run plain."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch

import headrace
import tiny_models
from headrace import obstacles, versions
from helpers import assert_native

ROOT = Path(__file__).parents[2]

PROGRAM = """
import logging, sys, warnings
import pytest, torch
{fault}
import headrace
from headrace.compile_backend import compile_graph

warnings.simplefilter("always", headrace.HeadraceWarning)
model, x = torch.nn.Linear(8, 2), torch.randn(3, 8)
expected, attributes = model(x), set(vars(model))
headrace.spill.enable("1GiB")
assert headrace.accelerate(model, device="vulkan", memory_budget="1GiB") is model
assert set(vars(model)) == attributes
with headrace.profiling():
    assert torch.equal(model(x), expected)
assert torch.equal(torch.compile(model, backend=compile_graph)(x), expected)
assert headrace.obstacle() in str(headrace.report(model))
assert headrace.restore(headrace.refresh(model)) is model
assert headrace.accelerate([model], device="meta")[0].weight.is_meta
for function in (headrace.check, headrace.attention):
    with pytest.raises(headrace.Error) as error:
        function(x, x, x)
    assert str(error.value) == headrace.obstacle()

logging.basicConfig(stream=sys.stdout)
from comfyui import nodes
assert nodes.HeadraceModel().accelerate(model=model) == nodes.HeadraceVAE().accelerate(vae=model) == (model,)
"""


def run_python(*arguments, first=()):
    """An editable install finds the package whatever comes first on the path, unless -S leaves its hook out."""
    paths = os.pathsep.join(map(str, [*first, ROOT, *sys.path]))
    command = [sys.executable, *(["-S"] if first else []), *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)


def assert_runs_plain_and_says_once(message, fault="", first=()):
    result = run_python("-c", PROGRAM.format(fault=fault), first=first)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(message) == 1
    assert result.stdout.count(message) == 1  # In ComfyUI's log.


@pytest.fixture
def damaged(tmp_path):
    """A folder with a copy of the package whose extension is no library."""
    ignored = shutil.ignore_patterns("*.so", "*.safetensors", "__pycache__")
    shutil.copytree(Path(headrace.__file__).parent, tmp_path / "headrace", ignore=ignored)
    (tmp_path / "headrace" / "_core.so").write_bytes(b"cut short")
    return tmp_path


@pytest.mark.parametrize("version", ["1.13.1", "2.4.1+cu121", "2.4.0a0+git1234"])
def test_release_before_the_oldest_is_named_with_the_remedy(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert f"this is {version}: pip install 'torch>={versions.OLDEST['torch']}'" in versions.too_old("torch")


@pytest.mark.parametrize("version", [f"{versions.OLDEST['torch']}.0a0+nv24.08", "2.100.0", "10.0", "unknown"])
def test_any_other_release_is_tried(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert versions.too_old("torch") is None


def test_old_torch_gives_one_message_and_models_and_nodes_run_plain():
    fault = "import torch._dynamo; torch.__version__ = '2.1.2'"
    assert_runs_plain_and_says_once("and this is 2.1.2: pip install", fault)


def test_new_torch_that_lacks_something_gives_one_message_and_models_and_nodes_run_plain():
    fault = "import torch._dynamo; del torch.OutOfMemoryError; torch.__all__.remove('OutOfMemoryError')"
    assert_runs_plain_and_says_once("Update Headrace, or install an earlier torch", fault)


def test_damaged_extension_gives_one_message_and_models_and_nodes_run_plain(damaged):
    assert_runs_plain_and_says_once("compiled extension does not load", first=[damaged])


@pytest.mark.parametrize("command", [["speak", "Hello", "--phonemes"], ["image", "a cat"], ["doctor"]], ids=str)
def test_command_with_a_damaged_extension_is_one_message(damaged, command):
    result = run_python("-m", "headrace", *command, first=[damaged])
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "_core.so" in result.stderr


def test_missing_torch_is_named():
    result = run_python("-c", "import sys, headrace; sys.modules['torch'] = None; print(headrace.obstacle())")
    assert "pip install torch" in result.stdout


@pytest.mark.usefixtures("inference")
def test_old_diffusers_leaves_only_its_own_models_plain(monkeypatch, recwarn, headrace_command):
    pipe = tiny_models.pipeline()
    expected = tiny_models.paint(pipe)
    obstacles.warn_once.cache_clear()
    monkeypatch.setattr(diffusers, "__version__", "0.20.2")
    headrace.accelerate(torch.nn.Sequential(pipe.unet))
    assert torch.equal(tiny_models.paint(headrace.accelerate(pipe)), expected)
    (message,) = [str(it.message) for it in recwarn if it.category is headrace.HeadraceWarning]
    assert "this is 0.20.2: pip install 'diffusers>=" in message
    assert "0.20.2" in str(headrace.report(pipe))
    with pytest.raises(headrace.Error, match=r"0\.20\.2"):
        headrace.check(pipe, "a cat")
    assert headrace_command("image", "a cat", "--model", "embedded")[::2] == (
        1,
        f"headrace: {versions.too_old('diffusers')}\n",
    )

    other = headrace.accelerate(torch.nn.Linear(8, 2))
    other(torch.randn(3, 8))
    assert_native(other)
