"""Each way to install, in a fresh environment, followed by the main job. On a GPU where there is one."""

import re
import runpy
import zipfile

import pytest
from environments import ROOT, released

OLDEST = runpy.run_path(ROOT / "python/headrace/versions.py")["OLDEST"]
OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.13"
# Its torch is a build for CUDA 12, and the newest is one for CUDA 13.
OLDEST_HOST = [*(f"{name}=={release}.*" for name, release in OLDEST.items()), "transformers<5"]
NEWEST_HOST = ["torch", "diffusers", "transformers"]


def assert_paints(environment, first="headrace"):
    facts = environment.job("paint", first)
    assert facts["file"].startswith(str(environment.folder))
    assert facts["error"] <= 1e-4
    assert facts["on_the_best_device"]
    assert facts["native_ops"] > 0
    assert facts["not_native"] == 0
    assert facts["new_threads"] == 0, "the engine should share PyTorch's pool"


def test_the_wheel_is_one_for_all_and_has_its_licences():
    wheel = released("*.whl")
    assert re.search(r"-cp310-abi3-manylinux", wheel.name)
    names = zipfile.ZipFile(wheel).namelist()
    assert {"LICENSE", "NOTICE", "fmt.txt", "cuda-runtime.txt", "libgomp.txt"} <= {it.split("/")[-1] for it in names}


@pytest.mark.parametrize("python", [OLDEST_PYTHON, NEWEST_PYTHON])
def test_the_wheel_speaks_with_no_torch(fresh, python):
    environment = fresh(python)
    environment.pip_install(released("*.whl"))
    assert "torch" not in environment.packages()
    facts = environment.job("speak")
    assert 1 < facts["seconds"] < 5
    assert facts["loudness"] > 0.01
    # Python's ctypes brings the first; the wheel has a spare of the second.
    assert set(facts["outside"]) <= {"libffi", "libgomp", "libstdc++", "libgcc_s", "libdl", "libpthread", "librt"}
    assert not re.search(r"has no \w+ back end", environment.run("-m", "headrace", "doctor"))


def test_the_wheel_loads_from_a_target_folder_of_uv(fresh):
    environment = fresh(NEWEST_PYTHON)
    environment.prepare("--target", environment.folder / "elsewhere", released("*.whl"))
    code = "import sys; sys.path.append('elsewhere'); from headrace import errors; print(errors.EXTENSION_FAILURE)"
    assert environment.run("-c", code).strip() == "None"


@pytest.mark.parametrize(
    ("python", "host"), [(OLDEST_PYTHON, OLDEST_HOST), (NEWEST_PYTHON, NEWEST_HOST)], ids=["oldest", "newest"]
)
def test_the_wheel_leaves_torch_alone_and_paints_with_no_compiler(fresh, python, host):
    environment = fresh(python)
    environment.prepare(*host, "accelerate", "peft")
    before = environment.packages()
    environment.pip_install(f"{released('*.whl')}[image]")
    assert before.items() <= environment.packages().items()
    for first in ("headrace", "torch"):
        assert_paints(environment, first)
    assert environment.job("fork") == {"status_of_child": 0, "calls": 1}
    environment.run("-m", "headrace", "image", "a red circle", "--model", "embedded", "--out", "circle.png")
    assert (environment.folder / "circle.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_a_source_install_paints(fresh, source):
    environment = fresh(NEWEST_PYTHON)
    environment.prepare(*NEWEST_HOST, "accelerate", "peft")
    environment.pip_install(released("*.tar.gz") if source == "sdist" else f"git+{ROOT.as_uri()}")
    assert_paints(environment)
