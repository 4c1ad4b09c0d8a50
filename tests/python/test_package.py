"""What the package declares, and what it does where something is missing. tests/package installs it for real."""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import headrace
from headrace import versions

ROOT = Path(__file__).parents[2]


def python(code, **variables):
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_installing_never_replaces_a_supported_torch_or_diffusers():
    requirements = [Requirement(line) for line in metadata.requires("headrace")]
    assert not any(it.name == "torch" and (it.specifier or not it.marker) for it in requirements)
    assert {str(it.specifier) for it in requirements if it.name == "diffusers"} == {f">={versions.OLDEST['diffusers']}"}


def test_the_extension_suits_every_python_and_links_no_torch():
    file = Path(headrace._core.__file__)
    assert file.name == "_core.abi3.so"
    needed = re.findall(r"NEEDED.*\[(.+)\]", subprocess.check_output(["readelf", "-d", file], text=True))
    assert "libc.so.6" in needed
    assert not [name for name in needed if re.match("lib(torch|c10|python|cu|nv|vulkan)", name)]


@pytest.mark.parametrize("order", ["headrace, torch", "torch, headrace"])
def test_acceleration_needs_no_compiler_and_shares_the_threads_of_torch(order):
    code = f"""
import os, {order}
torch.set_grad_enabled(False), torch.set_num_threads(3)
model, x = torch.nn.Conv2d(32, 32, 3), torch.randn(1, 32, 96, 96)
plain = model(x)
threads = len(os.listdir("/proc/self/task"))
print(torch.allclose(headrace.accelerate(model)(x), plain, atol=1e-4), headrace.report(model).calls)
print(len(os.listdir("/proc/self/task")) - threads)
"""
    assert python(code, PATH="") == ["True", "1", "0"]


def test_the_spare_openmp_serves_only_where_there_is_no_other(tmp_path):
    shutil.copy(Path(headrace.__file__).with_name("openmp.py"), tmp_path)
    (tmp_path / "spare").mkdir()
    system = subprocess.check_output(["c++", "-print-file-name=libgomp.so.1"], text=True).strip()
    code = f"""
import sys
sys.path[:] = [{str(tmp_path)!r}, *(it for it in sys.path if "-packages" not in it)]
import openmp
openmp._NAME = %r
openmp.load()
print(*{{line.split()[-1] for line in open("/proc/self/maps") if "gomp" in line}})
"""
    for name, is_spare_used in [("libgomp.so.1", False), ("libgomp-that-is-missing.so.1", True)]:
        shutil.copy(system, tmp_path / "spare" / name)
        [loaded] = python(code % name)
        assert loaded.startswith(str(tmp_path)) == is_spare_used


def test_onednn_is_loaded_from_where_its_package_is_installed(tmp_path):
    packages = tmp_path / "lib/python/site-packages"
    info = packages / "onednn_cpu_gomp-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: onednn-cpu-gomp\nVersion: 1\n")
    (info / "RECORD").write_text("../../libdnnl.so.3,,\n")
    library = shutil.copy(Path(sys.prefix, "lib/libdnnl.so.3"), tmp_path / "lib")
    code = """
import headrace._core
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libdnnl" in line})
"""
    assert python(code, PYTHONPATH=str(packages)) == [library]


@pytest.mark.parametrize("system", ["Windows", "Darwin"])
def test_the_installer_says_that_other_systems_are_not_supported(system, tmp_path):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, f"-DCMAKE_SYSTEM_NAME={system}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "runs on Linux only: it has not been built or tested on Windows or macOS" in " ".join(done.stderr.split())
