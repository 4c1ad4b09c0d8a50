"""The spilling allocator inside PyTorch, and `headrace run`. Its policy is tested in tests/cpp/spill."""

import os
import subprocess
import sys

import pytest
import torch

import headrace
import spill_cases

needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch")


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=300)


def succeeds(*arguments, **environment):
    process = python(*arguments, **environment)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture
def script(tmp_path):
    return tmp_path / "script.py"


@pytest.mark.gpu
@pytest.mark.parametrize("name", spill_cases.CASES)
def test_on_the_gpu(name):
    succeeds(spill_cases.__file__, name)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_script_spills_and_is_told_once(script, backend):
    script.write_text(
        "import torch\n"
        "torch.cuda.set_per_process_memory_fraction(0.0)\n"
        "print(sum(torch.ones(2**23, device='cuda').sum().item() for _ in range(3)))\n"
    )
    process = succeeds("-m", "headrace", "run", script, PYTORCH_CUDA_ALLOC_CONF=f"backend:{backend}")
    assert float(process.stdout) == 3 * 2**23
    assert process.stderr.count("spill to host memory") == 1


@pytest.mark.gpu
def test_enabling_too_late_names_the_remedy():
    process = python("-c", "import torch, headrace; torch.ones(1, device='cuda'); headrace.spill.enable()")
    assert "DeviceError" in process.stderr
    assert "at the top of the program" in process.stderr


@needs_cuda_build
def test_enabling_waits_for_torch_and_leaves_cuda_unstarted():
    program = """
import importlib.util, sys, headrace
headrace.spill.enable("64MiB")
headrace.spill.enable("32MiB")
assert importlib.util.find_spec("torch") and "torch" not in sys.modules and not headrace.spill.status().enabled
import torch, torch._inductor.config
assert headrace.spill.status() == headrace.spill.Status(True, 0, 0, 0, 0, 32 * 2**20)
assert torch.cuda.get_allocator_backend() == "pluggable" and not torch.cuda.is_initialized()
assert not torch._inductor.config.triton.cudagraph_trees
"""
    assert "Headrace" not in succeeds("-c", program).stderr


@needs_cuda_build
def test_an_allocator_named_in_the_environment_gives_way_and_other_settings_stay():
    program = """
import os, torch, headrace
headrace.spill.enable()
print(os.environ["PYTORCH_CUDA_ALLOC_CONF"])
torch._C._accelerator_setAllocatorSettings("")  # Makes PyTorch read the environment, as pinning memory would.
"""
    settings = "max_split_size_mb:64,backend:native,pinned_num_register_threads:2"
    output = succeeds("-c", program, PYTORCH_CUDA_ALLOC_CONF=settings).stdout
    assert output == "max_split_size_mb:64,pinned_num_register_threads:2\n"


def test_a_limit_beyond_the_machine_is_lowered_with_a_warning():
    process = succeeds(
        "-c", "from headrace import spill; spill.enable('900TiB'); print(spill.status().host_limit_bytes)"
    )
    assert int(process.stdout) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert "can be had" in process.stderr


@pytest.mark.parametrize("limit", ["lots", "", -1, 0, True, float("nan")])
def test_a_limit_that_is_nonsense_is_named(limit):
    with pytest.raises(headrace.UsageError, match="not an amount of memory"):
        headrace.spill.enable(limit)
    assert not headrace.spill.status().enabled


def test_run_gives_the_script_its_arguments_folder_and_exit_status(script):
    script.with_name("neighbour.py").write_text("")
    script.write_text(
        "import sys, neighbour, headrace\n"
        "print(__name__, *sys.argv[1:], headrace.spill.status().host_limit_bytes, 'torch' in sys.modules)\n"
        "sys.exit(3)\n"
    )
    process = python("-m", "headrace", "run", "--host-limit", "1m", script, "--", "--help", "--host-limit", "x")
    assert (process.returncode, process.stdout) == (3, f"__main__ -- --help --host-limit x {2**20} False\n")


def test_run_lets_the_script_spawn_processes(script):
    script.write_text(
        "import multiprocessing\n"
        "def double(x): return 2 * x\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool: print(pool.apply(double, (4,)))\n"
    )
    assert succeeds("-m", "headrace", "run", script).stdout == "8\n"


def test_run_lets_the_script_pickle_its_classes_after_its_last_line(script):
    script.write_text(
        "import atexit, pickle, threading\n"
        "class State: pass\n"
        "def save(): print(type(pickle.loads(pickle.dumps(State()))) is State)\n"
        "atexit.register(save)\n"
        "threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()\n"
    )
    assert succeeds("-m", "headrace", "run", script).stdout == "True\nTrue\n"


def test_run_shows_the_scripts_own_traceback(script):
    script.write_text("open('no such file')")
    process = python("-m", "headrace", "run", script)
    assert process.returncode == 1
    assert process.stderr.startswith(f'Traceback (most recent call last):\n  File "{script}", line 1')


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [((), "name a script"), (("absent.py",), "there is no script"), (("--host-limit", "x", "a.py"), "not an amount")],
)
def test_run_refuses_bad_arguments_in_one_line(arguments, complaint):
    process = python("-m", "headrace", "run", *arguments)
    assert process.returncode != 0
    assert complaint in process.stderr
    assert process.stderr.count("\n") == 1
