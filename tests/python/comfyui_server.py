"""A real ComfyUI, headless and on loopback, with the node pack installed, and workflows to submit to it."""

import contextlib
import itertools
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import torch

PACK = pathlib.Path(__file__).parents[2] / "comfyui"
TIMEOUT_S = 600


class Node:
    """An argument that is a Node stands for its first output, and `node[1]` for its second."""

    def __init__(self, class_type, /, **inputs):
        self.class_type, self.inputs, self.output = class_type, inputs, 0

    def __getitem__(self, output):
        other = Node(self.class_type, **self.inputs)
        other.output = output
        return other

    def add_to(self, workflow):
        """Equal nodes get one id, so that ComfyUI's cache works as it does for a user who edits a workflow."""
        inputs = {name: it.add_to(workflow) if isinstance(it, Node) else it for name, it in self.inputs.items()}
        entry = {"class_type": self.class_type, "inputs": inputs}
        key = next((key for key, it in workflow.items() if it == entry), str(len(workflow)))
        workflow[key] = entry
        return [key, self.output]


class Server:
    def __init__(self, folder, flags, environment=None):
        self.folder, self._names, self._written = folder, itertools.count(), set()
        self.device = "cpu" if "--cpu" in flags else "cuda"
        packs = {"headrace": PACK, "fixtures": pathlib.Path(__file__).parent / "comfyui_fixtures"}
        if animatediff := os.environ.get("HEADRACE_ANIMATEDIFF"):
            packs["animatediff"] = animatediff
        (folder / "output").mkdir()
        for name, source in packs.items():
            shutil.copytree(source, folder / "custom_nodes" / name, ignore=shutil.ignore_patterns(".git"))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        command = [
            os.environ.get("HEADRACE_COMFYUI_PYTHON", sys.executable),
            f"{os.environ['HEADRACE_COMFYUI']}/main.py",
        ]
        command += ["--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes", "--disable-auto-launch"]
        command += ["--base-directory", str(folder), "--database-url", "sqlite:///:memory:", *flags]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (environment or {}))

    def __enter__(self):
        def answers():
            with contextlib.suppress(urllib.error.URLError):
                return self.ask("system_stats")

        try:
            self.wait_for(answers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder / "models", ignore_errors=True)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def ask(self, path, body=None):
        request = urllib.request.Request(f"{self._url}/{path}", None if body is None else json.dumps(body).encode())
        try:
            with self._opener.open(request, timeout=TIMEOUT_S) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read()) from None

    def wait_for(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not (result := condition()):
            assert self._process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.1)
        return result

    def submit(self, output):
        output.add_to(workflow := {})
        return self.ask("prompt", {"prompt": workflow})["prompt_id"]

    def outcome(self, prompt_id):
        return self.wait_for(lambda: self.ask(f"history/{prompt_id}"))[prompt_id]

    def text_of(self, output):
        outcome = self.outcome(self.submit(output))
        assert outcome["status"]["status_str"] == "success", self.log[-3000:]
        return list(outcome["outputs"].values())[-1]["text"][0]

    def file(self, stem):
        """The name of a model file, which is written on first use."""
        if (name := f"{stem}.safetensors") not in self._written:
            self.text_of(Node("WriteFile", name=name))
            self._written.add(name)
        return name

    def compute(self, node):
        """The node's result, and the report's fields just after."""
        name = f"{next(self._names)}.pt"
        state = json.loads(self.text_of(Node("Keep", value=node, name=name)))
        return torch.load(self.folder / "output" / name), state
