"""Fresh Python environments outside the checkout, as a user has them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOBS = Path(__file__).parent / "jobs"


def released(pattern):
    found = list((ROOT / "dist").glob(pattern))
    assert len(found) == 1, f"dist/ should hold one {pattern}; scripts/release.sh makes it"
    return found[0]


class Environment:
    def __init__(self, folder, python):
        self.folder, self.python = folder, folder / "venv/bin/python"
        made = subprocess.run(["uv", "venv", "--quiet", "--seed", "--python", python, folder / "venv"], check=False)
        if made.returncode:
            pytest.fail(f"this needs Python {python} on PATH, or a network from which uv can fetch it")
        # The only program of the system's that a job can find. So there is no compiler.
        (folder / "bin").mkdir()
        (folder / "bin/espeak-ng").symlink_to(shutil.which("espeak-ng"))

    def prepare(self, *requirements):
        """What the user had before. uv is quicker than pip with PyTorch's gigabytes."""
        subprocess.run(["uv", "pip", "install", "--quiet", "--python", self.python, *requirements], check=True)

    def pip_install(self, *arguments):
        command = [self.python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
        subprocess.run(command, cwd=self.folder, check=True)

    def packages(self):
        return {it["name"]: it["version"] for it in json.loads(self.run("-m", "pip", "list", "--format=json"))}

    def run(self, *arguments):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "LD_"))}
        variables["PATH"] = f"{self.python.parent}:{self.folder / 'bin'}"
        done = subprocess.run(
            [self.python, *arguments], cwd=self.folder, env=variables, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def job(self, name, *arguments):
        return json.loads(self.run(shutil.copy(JOBS / f"{name}.py", self.folder), *arguments).splitlines()[-1])
