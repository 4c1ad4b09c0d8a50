"""List the devices, test each against the CPU, and print a report for a bug tracker."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import platform
from dataclasses import dataclass
from importlib import metadata
from multiprocessing.connection import Connection

from headrace import Error, _core, versions
from headrace.cli.choice import best_device
from headrace.errors import DeviceError
from headrace.sizes import format_bytes

_SIDE, _SOFTWARE_SIDE = 48, 8
_MOST_SECONDS = 180
# The fidelity rule's bound, and for float16 a few times the rounding of its five steps.
_LIMITS = {"float32": 1e-4, "float16": 4e-3}
_PACKAGES = ("headrace", "torch", "diffusers", "transformers")
_SETTINGS = ("HEADRACE_VULKAN_", "VK_", "RADV_", "ANV_", "MESA_", "CUDA_VISIBLE_", "HIP_VISIBLE_", "HSA_OVERRIDE_")


@dataclass(frozen=True)
class _Device:
    name: str
    facts: str
    side: int = _SIDE
    """Of its test's picture, or 0 if it cannot be tested."""


def add_arguments(_parser: argparse.ArgumentParser) -> None:
    pass


def _version(package: str) -> str:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return "not installed"


def _cuda_devices() -> list[_Device]:
    found: list[_Device] = []
    for name in (f"cuda:{index}" for index in itertools.count()):
        try:
            found.append(_Device(name, _core.open_device(name).description()))
        except DeviceError as error:
            return found or [_Device("cuda", f"none. {error}", 0)]
    return found


def _vulkan_devices() -> list[_Device]:
    try:
        adapters = _core.list_vulkan_devices()
    except DeviceError as error:
        return [_Device("vulkan", f"none. {error}", 0)]
    found = []
    for it in adapters:
        if it.obstacle:
            found.append(_Device(it.name, f"{it.hardware}; cannot be used: {it.obstacle}", 0))
        else:
            facts = f"{it.hardware}, {it.kind}, {format_bytes(it.memory_bytes)}; {it.driver}; {it.path}"
            found.append(_Device(it.name, facts, _SOFTWARE_SIDE if it.kind == "software" else _SIDE))
    return found or [_Device("vulkan", "none. The drivers found no device.", 0)]


def _compare_with_cpu(device: _Device, answer: Connection) -> None:
    """Sends whether it passed, and the lines to print."""
    import numpy as np

    from headrace.cli import self_test

    passed, lines = True, []
    try:
        expected, cpu_seconds = self_test.run("cpu", device.side, "float32")
        for dtype, limit in _LIMITS.items():
            result, seconds = self_test.run(device.name, device.side, dtype)
            error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
            passed = passed and error <= limit
            lines.append(
                f"{dtype}: {'passed' if error <= limit else 'FAILED'}, {error:.1e} from the CPU's float32; "
                f"{1e3 * seconds:.2f} ms, {cpu_seconds / seconds:.3g}x its speed"
            )
    except Error as failure:
        passed = False
        lines.append(f"FAILED: {failure}")
    answer.send((passed, lines))


def _test(device: _Device) -> tuple[bool, list[str]]:
    """In a process of its own, so that a driver that crashes or hangs still gets its line in the report."""
    context = multiprocessing.get_context("spawn")
    answers, answer = context.Pipe(duplex=False)
    process = context.Process(target=_compare_with_cpu, args=(device, answer))
    process.start()
    answer.close()
    try:
        if not answers.poll(_MOST_SECONDS):
            return False, [f"FAILED: no result in {_MOST_SECONDS} s"]
        outcome: tuple[bool, list[str]] = answers.recv()
        return outcome
    except EOFError:
        process.join()
        return False, [f"FAILED: the test's process ended with status {process.exitcode}"]
    finally:
        process.kill()
        process.join()


def run(_options: argparse.Namespace) -> None:
    print(", ".join(f"{package} {_version(package)}" for package in _PACKAGES))
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for reason in filter(None, map(versions.too_old, versions.OLDEST)):
        print(reason)
    for name in sorted(name for name in os.environ if name.startswith(_SETTINGS)):
        print(f"{name}={os.environ[name]}")
    cuda, failed = _cuda_devices(), []
    for device in (_Device("cpu", _core.open_device("cpu").description()), *cuda, *_vulkan_devices()):
        print(f"\n{device.name}: {device.facts}", flush=True)
        if device.side:
            passed, lines = _test(device)
            print(*(f"  {line}" for line in lines), sep="\n", flush=True)
            failed += [] if passed else [device.name]
    print(f"\nThe commands choose {best_device(cuda[0].side > 0)}; --device names another.")
    if failed:
        raise Error(f"the self-test failed on {', '.join(failed)}; please put all of the above in a bug report")
