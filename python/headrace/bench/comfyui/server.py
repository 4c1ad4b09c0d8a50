"""A real ComfyUI, headless and on loopback, with Headrace's nodes installed, and workflows to submit to it."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from headrace import Error

_TIMEOUT_S = 600
_CHECKOUTS_PACK = Path(__file__).parents[4] / "comfyui"


class Node:
    """An argument that is a Node stands for its first output, and `node[1]` for its second."""

    def __init__(self, class_type: str, /, **inputs: Any) -> None:
        self.class_type, self.inputs, self.output = class_type, inputs, 0

    def __getitem__(self, output: int) -> "Node":
        other = Node(self.class_type, **self.inputs)
        other.output = output
        return other

    def add_to(self, workflow: dict[str, Any]) -> list[object]:
        """Equal nodes get one id, so that ComfyUI's cache works as it does for a user who edits a workflow."""
        inputs = {name: it.add_to(workflow) if isinstance(it, Node) else it for name, it in self.inputs.items()}
        entry = {"class_type": self.class_type, "inputs": inputs}
        key = next((key for key, it in workflow.items() if it == entry), str(len(workflow)))
        workflow[key] = entry
        return [key, self.output]


def headraces_pack() -> Path:
    """That of the checkout that Headrace runs from, or else the one installed in ComfyUI."""
    installed = Path(os.environ.get("HEADRACE_COMFYUI", ""), "custom_nodes", "headrace")
    for pack in (_CHECKOUTS_PACK, installed):
        if (pack / "nodes.py").exists():
            return pack
    raise Error(f"Headrace's nodes are not in {installed}; copy the folder comfyui/ there")


class Server:
    """It keeps its files in `folder`, and leaves the ComfyUI that HEADRACE_COMFYUI names as it is."""

    def __init__(
        self,
        folder: Path,
        flags: Sequence[str],
        environment: Mapping[str, str] | None = None,
        packs: Mapping[str, Path] | None = None,
    ) -> None:
        """`packs` are more custom nodes. Files for the pack called "bench" are laid over its own."""
        self.folder, self._names = folder, itertools.count()
        self._written: set[str] = set()
        self.device = "cpu" if "--cpu" in flags else "cuda"
        (folder / "output").mkdir()
        own_packs = {"headrace": headraces_pack(), "bench": Path(__file__).parent / "pack"}
        for name, source in (*own_packs.items(), *(packs or {}).items()):
            target = folder / "custom_nodes" / name
            shutil.copytree(source, target, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        variables = {**os.environ, **(environment or {})}
        command = [variables.get("HEADRACE_COMFYUI_PYTHON", sys.executable), f"{variables['HEADRACE_COMFYUI']}/main.py"]
        command += ["--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes", "--disable-auto-launch"]
        command += ["--base-directory", str(folder), "--front-end-root", str(folder / "output")]
        command += ["--database-url", "sqlite:///:memory:", *flags]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=variables)

    def __enter__(self) -> "Server":
        def answers() -> Any:
            with contextlib.suppress(urllib.error.URLError):
                return self.ask("system_stats")

        try:
            self.wait_for(answers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_error: object) -> None:
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder / "models", ignore_errors=True)

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def _failure(self, what: str) -> Error:
        return Error(f"ComfyUI {what}. Its log ends:\n{self.log[-3000:]}")

    def ask(self, path: str, body: object = None) -> Any:
        request = urllib.request.Request(f"{self._url}/{path}", None if body is None else json.dumps(body).encode())
        try:
            with self._opener.open(request, timeout=_TIMEOUT_S) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            raise Error(f"ComfyUI refused /{path}: {error.read().decode()}") from None

    def wait_for(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + _TIMEOUT_S
        while not (result := condition()):
            if self._process.poll() is not None:
                raise self._failure("has stopped")
            if time.monotonic() > deadline:
                raise self._failure(f"took more than {_TIMEOUT_S} s")
            time.sleep(0.1)
        return result

    def submit(self, output: Node | dict[str, Any]) -> str:
        """Takes a workflow, or the node that ends one. Returns the id that `outcome` takes."""
        workflow = {} if isinstance(output, Node) else output
        if isinstance(output, Node):
            output.add_to(workflow)
        return str(self.ask("prompt", {"prompt": workflow})["prompt_id"])

    def outcome(self, prompt_id: str) -> Any:
        return self.wait_for(lambda: self.ask(f"history/{prompt_id}"))[prompt_id]

    def outputs_of(self, output: Node | dict[str, Any]) -> Any:
        outcome = self.outcome(self.submit(output))
        if outcome["status"]["status_str"] != "success":
            raise self._failure("could not run a workflow")
        return outcome["outputs"]

    def text_of(self, output: Node) -> str:
        return str(list(self.outputs_of(output).values())[-1]["text"][0])

    def file(self, stem: str) -> str:
        """The name of a model file, which is written on first use."""
        if (name := f"{stem}.safetensors") not in self._written:
            self.text_of(Node("WriteFile", name=name))
            self._written.add(name)
        return name

    def compute(self, node: Node) -> tuple[torch.Tensor, dict[str, Any]]:
        """The node's result, and the report's fields just after."""
        name = f"{next(self._names)}.pt"
        state = json.loads(self.text_of(Node("Keep", value=node, name=name)))
        return torch.load(self.folder / "output" / name), state
