import os

import pytest
import torch

from headrace.cli import main

pytest.register_assert_rewrite("helpers")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("HEADRACE_REQUIRE_CUDA") == "1":
            pytest.fail("HEADRACE_REQUIRE_CUDA=1, but PyTorch sees no GPU")
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def inference():
    """Seeded, without gradients, and in true float32."""
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def training():
    """Seeded, and in true float32."""
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def headrace_command(capsys):
    """Runs the command in this process; returns its status, output and errors."""

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
