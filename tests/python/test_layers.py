"""Includes go one way between the layers, and only one layer calls the operating system."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# What each layer stands on. It may include those, and whatever they stand on.
STANDS_ON = {
    "core": [],
    "os": ["core"],
    "ops": ["core"],
    "graph": ["ops"],
    "gradients": ["graph"],
    "passes": ["gradients"],
    "plan": ["graph"],
    "split": ["plan", "passes"],
    "runtime": ["split", "os"],
    "backends/shared": ["runtime"],
    "backends/cpu": ["backends/shared"],
    "backends/cuda": ["backends/shared"],
    "backends/vulkan": ["backends/shared"],
    "backends/registry": ["backends/shared"],
    "headrace": ["core"],
    "onnx": ["backends/registry", "headrace"],
    "speech": ["onnx"],
    "spill": ["os"],
    "bindings": ["speech", "spill"],
}
BACK_ENDS = {"backends/cpu", "backends/cuda", "backends/vulkan"}
# Headers in angle brackets with a dot in their name. The others are the C++ library's.
PORTABLE = re.compile(
    r"(fmt|hwy|nanobind|nlohmann|oneapi|protozero|vulkan)/.*|(cuda\w*|cxxabi|iconv|immintrin|omp|sndfile|utf8proc)\.h"
)


def layer_of(path):
    first, *rest = path.split("/")
    if first != "backends":
        return first
    if len(rest) > 1:
        return f"backends/{rest[0]}"
    return "backends/registry" if Path(path).stem == "registry" else "backends/shared"


def under(layer):
    return {layer}.union(*map(under, STANDS_ON[layer]))


def faults(path, text):
    layer = layer_of(path)
    allowed = under(layer) | (BACK_ENDS if path == "backends/registry.cpp" else set())
    found = [name for name in re.findall(r'^#include "(.+/.+)"', text, re.M) if layer_of(name) not in allowed]
    if layer != "os":
        found += [name for name in re.findall(r"^#include <(.+\..+)>", text, re.M) if not PORTABLE.fullmatch(name)]
        found += re.findall(r'"/(?:proc|sys|dev)/', text)
    return found


def test_every_file_keeps_to_its_layer():
    files = {
        path.relative_to(base).as_posix(): path.read_text(encoding="utf-8")
        for base, folder in [(ROOT / "src", "."), (ROOT / "include", "."), (ROOT, "bindings")]
        for path in (base / folder).rglob("*")
        if path.suffix in (".h", ".cpp", ".cuh", ".cu")
    }
    assert {layer_of(path) for path in files} == STANDS_ON.keys()
    assert {path: found for path, text in files.items() if (found := faults(path, text))} == {}


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("passes/fuse.cpp", '#include "runtime/backend.h"'),
        ("onnx/reader.cpp", '#include "backends/cpu/threads.h"'),
        ("backends/vulkan/pager.cpp", '#include "backends/cuda/pager.h"'),
        ("backends/cpu/arena.cpp", '#include "backends/registry.h"'),
        ("speech/voice.cpp", "#include <unistd.h>"),
        ("spill/process.cpp", "#include <sys/mman.h>"),
        ("runtime/device.cpp", 'std::ifstream file("/proc/meminfo");'),
    ],
)
def test_a_breach_is_found(path, line):
    assert len(faults(path, f"#include <vector>\n{line}\n")) == 1
