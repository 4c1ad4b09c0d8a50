"""The node pack inside the real ComfyUI. tests/README.md says how to run these."""

import collections
import json
import os
import pathlib
import re
import subprocess
import sys

import pytest
import torch

from changes import differ
from headrace.bench.comfyui import rows
from headrace.bench.comfyui.server import Node, Server, headraces_pack
from helpers import assert_close, open_vulkan

needs_comfyui = pytest.mark.skipif("HEADRACE_COMFYUI" not in os.environ, reason="HEADRACE_COMFYUI names no checkout")

HAS_DYNAMIC_VRAM = pathlib.Path(os.environ.get("HEADRACE_COMFYUI", ""), "comfy", "memory_management.py").exists()
FLOAT32 = ["--force-fp32", "--fp32-vae"]
PACK = headraces_pack()


def start(folder, flags, environment=None):
    packs = {"bench": pathlib.Path(__file__).parent / "comfyui_fixtures"}
    if animatediff := os.environ.get("HEADRACE_ANIMATEDIFF"):
        packs["animatediff"] = animatediff
    return Server(folder, flags, environment, packs)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, tmp_path_factory):
    """With default flags but for the dtype, and with models kept between workflows."""
    flags = [*FLOAT32, "--cache-lru", "200", *(["--cpu"] if request.param == "cpu" else [])]
    with start(tmp_path_factory.mktemp("comfyui"), flags) as server:
        yield server


def load(server, stem, dtype="default"):
    return Node("UNETLoader", unet_name=server.file(stem), weight_dtype=dtype)


def with_lora(server, model, stem, strength=1.0):
    return Node("LoraLoaderModelOnly", model=model, lora_name=server.file(stem), strength_model=strength)


def conditions(width=768):
    return {name: Node("RandomText", width=width, seed=seed) for seed, name in enumerate(["positive", "negative"])}


def sample(model, shape=(1, 4, 8, 8), **inputs):
    settings = {"seed": 1, "steps": 3, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    latent = Node("RandomLatent", shape=str(list(shape)))
    return Node("KSampler", model=model, latent_image=latent, **settings | conditions() | inputs)


def fast_model(model):
    return Node("HeadraceModel", model=model)


def on_vulkan(model):
    return Node("HeadraceModel", model=model, device="vulkan")


def fast_vae(vae):
    return Node("HeadraceVAE", vae=vae)


def compare(server, workflow, accelerate=fast_model, left_to_pytorch=()):
    """Runs `workflow(node)` without and with Headrace's node. Returns the result, and what the report gained."""
    expected, before = server.compute(workflow(lambda it: it))
    result, after = server.compute(workflow(accelerate))
    assert_close(result, expected)
    gained = {
        name: collections.Counter(value) - collections.Counter(before[name])
        if isinstance(value, dict)
        else value - before[name]
        for name, value in after.items()
        if not isinstance(value, str)
    }
    assert gained["fallback_ops"].keys() <= set(left_to_pytorch), after
    assert gained["plain_calls"] == 0, after
    assert gained["calls"] > 0
    # Whichever attention ComfyUI chose, the engine's own kernel ran.
    assert any("attention" in kernel for kernel in gained["kernels"])
    assert not any("softmax" in kernel for kernel in gained["kernels"])
    assert after["arena_bytes"] == 0
    return result, gained


def counts(gained):
    return gained["captures"], gained["plans"]


@needs_comfyui
def test_checkpoints_and_loras_before_and_after_the_node(server):
    model = load(server, "sd15")
    base, gained = compare(server, lambda node: sample(node(model)))
    assert (gained["calls"], *counts(gained)) == (3, 1, 1)
    pictures = [base]
    for workflow in (
        lambda node: sample(node(with_lora(server, model, "a"))),
        lambda node: sample(with_lora(server, node(model), "b")),
        lambda node: sample(with_lora(server, node(model), "b", 0.5)),
        lambda node: sample(node(model), seed=2),
    ):
        picture, gained = compare(server, workflow)
        pictures.append(picture)
        assert gained["plans"] == 0
        assert gained["replays"] >= 2
    assert differ(*pictures, compare(server, lambda node: sample(node(load(server, "other"))))[0])
    # Another node, so that it is not answered from the cache.
    again, _ = compare(server, lambda node: sample(node(with_lora(server, model, "a", 0.0))))
    assert torch.equal(again, base)


@needs_comfyui
@pytest.mark.skipif(not HAS_DYNAMIC_VRAM, reason="this ComfyUI has no dynamic VRAM")
@pytest.mark.parametrize("dtype", ["default", "fp8_e4m3fn"])
def test_model_loaded_again_under_dynamic_vram_has_the_dtype_asked_for_not_the_files(server, dtype):
    model = load(server, "other", dtype)
    compare(server, lambda node: sample(node(model)), lambda it: fast_model(Node("AsUnderDynamicVram", model=it)))


@needs_comfyui
def test_vulkan_is_chosen_and_a_lora_takes_effect(server):
    open_vulkan()
    model = load(server, "sd15")
    pictures = []
    for it in (model, with_lora(server, model, "a")):
        picture, gained = compare(server, lambda node, it=it: sample(node(it)), on_vulkan)
        pictures.append(picture)
        assert any("_fma_" in kernel or "_matrix_" in kernel for kernel in gained["kernels"])
    assert differ(*pictures)


@needs_comfyui
def test_report_counts_a_node_whose_setting_was_changed_and_changed_back(server):
    model = load(server, "sd15")
    for seed, replay in enumerate([True, False, True], start=10):
        _, gained = compare(
            server,
            lambda node, seed=seed: sample(node(model), seed=seed),
            lambda it, replay=replay: Node("HeadraceModel", model=it, replay=replay),
        )
        assert (gained["calls"], gained["replays"] > 0) == (3, replay)


@needs_comfyui
def test_controlnet_strength(server):
    model, image = load(server, "sd15"), Node("RandomImage", shape="[1, 64, 64, 3]")
    control = Node("ControlNetLoader", control_net_name=server.file("control"))
    pictures, plans = [], 0
    for strength, end in ((1.0, 1.0), (0.4, 1.0), (0.4, 0.5)):
        settings = {"strength": strength, "start_percent": 0.0, "end_percent": end}
        both = Node("ControlNetApplyAdvanced", control_net=control, image=image, **conditions(), **settings)
        picture, gained = compare(server, lambda node, it=both: sample(node(model), positive=it[0], negative=it[1]))
        pictures.append(picture)
        plans += gained["plans"]
        assert gained["replays"] > 0
    assert differ(*pictures)
    assert plans <= 2


@needs_comfyui
@pytest.mark.parametrize("version", ["FreeU", "FreeU_V2"])
def test_freeu(server, version):
    model, pictures = load(server, "sd15"), []
    for s2, plans in ((0.2, 1), (0.7, 0)):
        picture, gained = compare(
            server, lambda node, s2=s2: sample(Node(version, model=node(model), b1=1.3, b2=1.4, s1=0.9, s2=s2))
        )
        pictures.append(picture)
        assert counts(gained) == (1, plans)
    assert differ(*pictures)


@needs_comfyui
def test_low_vram_with_a_lora_applied_at_each_cast(server):
    model, pictures = load(server, "other"), []
    for stem in "ab":
        picture, _ = compare(
            server,
            lambda node, stem=stem: sample(Node("ShortOfMemory", model=node(with_lora(server, model, stem)))),
            # The LoRA is added in place to the copy that PyTorch has brought to the GPU.
            left_to_pytorch=() if server.device == "cpu" else ("add_", "__iadd__"),
        )
        pictures.append(picture)
    assert "patched at each cast: 30" in server.log
    assert differ(*pictures)


@needs_comfyui
@pytest.mark.parametrize("dtype", ["fp8_e4m3fn", "fp8_e5m2"])
def test_float8_weights_with_a_lora(server, dtype):
    # ComfyUI rounds a patched weight to 8 bits when it loads it, and dynamic VRAM has its own code for that.
    model = Node("WithoutDynamicVram", model=load(server, "sd15", dtype))
    _, gained = compare(server, lambda node: sample(node(with_lora(server, model, "a"))))
    assert counts(gained) == (1, 1)


@needs_comfyui
@pytest.mark.parametrize(("stem", "shape", "width"), [("sdxl", (1, 4, 8, 6), 2048), ("wan22", (1, 48, 2, 4, 6), 4096)])
def test_other_families(server, stem, shape, width):
    _, gained = compare(server, lambda node: sample(node(load(server, stem)), shape, **conditions(width)))
    # Wan makes a table on the CPU, and its copy to a GPU divides the step in two.
    assert counts(gained) == (1, 2 if stem == "wan22" and server.device == "cuda" else 1)


@needs_comfyui
@pytest.mark.skipif("HEADRACE_ANIMATEDIFF" not in os.environ, reason="HEADRACE_ANIMATEDIFF names no checkout")
def test_animatediff_evolved(server):
    model, settings = (
        load(server, "sd15_full_width"),
        {"model_name": server.file("motion"), "beta_schedule": "autoselect"},
    )
    # Not run plain: a dynamic model puts the buffers of its first noise schedule back into any later one.
    still, _ = server.compute(sample(fast_model(model), (3, 4, 8, 8)))
    moving, gained = compare(
        server, lambda node: sample(Node("ADE_AnimateDiffLoaderGen1", model=node(model), **settings), (3, 4, 8, 8))
    )
    assert gained["plans"] == 1
    assert differ(moving, still)
    # Another node, so that it is not answered from the cache.
    assert torch.equal(server.compute(sample(Node("Timed", model=fast_model(model)), (3, 4, 8, 8)))[0], still)


@needs_comfyui
@pytest.mark.parametrize(
    ("stem", "latent", "image"),
    [("image_vae", [1, 4, 4, 5], [1, 32, 40, 3]), ("wan22_vae", [1, 48, 3, 2, 3], [9, 32, 48, 3])],
)
def test_vae(server, stem, latent, image):
    vae = Node("VAELoader", vae_name=server.file(stem))
    samples, pixels = Node("RandomLatent", shape=str(latent)), Node("RandomImage", shape=str(image))
    compare(server, lambda node: Node("VAEDecode", vae=node(vae), samples=samples), fast_vae)
    compare(server, lambda node: Node("VAEEncode", vae=node(vae), pixels=pixels), fast_vae)


@needs_comfyui
def test_vae_serves_nodes_that_call_it_themselves(server):
    vae, image = Node("VAELoader", vae_name=server.file("wan21_vae")), Node("RandomImage", shape="[1, 32, 32, 3]")
    settings = {"width": 32, "height": 32, "length": 9, "batch_size": 1, "start_image": image, **conditions(4096)}
    compare(server, lambda node: Node("WanImageToVideo", vae=node(vae), **settings), fast_vae)
    tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}
    samples = Node("RandomLatent", shape="[1, 16, 2, 8, 16]")
    _, gained = compare(server, lambda node: Node("VAEDecodeTiled", vae=node(vae), samples=samples, **tiles), fast_vae)
    assert gained["calls"] > gained["captures"]


@needs_comfyui
def test_budget_splits_a_decode_and_nonsense_is_named(server):
    vae, samples = (
        Node("VAELoader", vae_name=server.file("wan21_vae")),
        Node("RandomLatent", shape="[1, 16, 1, 96, 96]"),
    )

    def decode(budget):
        return Node("VAEDecode", vae=Node("HeadraceVAE", vae=vae, memory_budget=budget), samples=samples)

    result, state = server.compute(decode("36MiB"))
    assert state["split_ops"] > 0
    assert_close(result, server.compute(Node("VAEDecode", vae=vae, samples=samples))[0])
    outcome = server.outcome(server.submit(Node("Keep", value=decode("lots"), name="never")))
    assert "not an amount of memory" in json.dumps(outcome["status"])


@needs_comfyui
def test_cancel_then_report_then_unload(server):
    model = load(server, "sd15")
    offset = len(server.log)
    prompt_id = server.submit(Node("Keep", value=sample(fast_model(model), steps=10_000), name="never"))
    server.wait_for(lambda: re.search(r"[1-9]\d*/10000", server.log[offset:]))
    server.ask("interrupt", {})
    assert "execution_interrupted" in json.dumps(server.outcome(prompt_id)["status"])
    assert "10000/10000" not in server.log[offset:]
    compare(server, lambda node: sample(node(model), seed=3))
    assert "native ops" in server.text_of(Node("HeadraceReport", after=sample(fast_model(model), seed=3)))

    server.ask("free", {"unload_models": True, "free_memory": True})
    states = []
    server.wait_for(
        lambda: states.append(server.compute(Node("RandomLatent", shape="[1]"))[1]) or not states[-1]["loaded_models"]
    )
    _, state = server.compute(Node("RandomLatent", shape="[2]"))
    assert (state["calls"], state["arena_bytes"]) == (0, 0)
    assert state["gpu_bytes"] < 2**26  # cuBLAS keeps a workspace.
    assert "memory leak" not in server.log


@needs_comfyui
@pytest.mark.parametrize("path", sorted((PACK / "example_workflows").glob("*.json")), ids=lambda path: path.stem)
def test_example_workflows_run_and_give_plains_pictures(server, path):
    """As they are, but for their sizes and steps."""
    workflow, small = json.loads(path.read_text()), {"width": 64, "height": 64, "length": 5, "steps": 2}
    for inputs in (node["inputs"] for node in workflow.values()):
        inputs |= {name: small[name] for name in small.keys() & inputs.keys()}
        for value in inputs.values():
            if str(value).endswith(".safetensors"):
                server.file(value.removesuffix(".safetensors"))
    key_of = {node["class_type"]: key for key, node in workflow.items()}
    for kind in ("HeadraceModel", "HeadraceVAE", "HeadraceReport"):
        assert server.ask(f"object_info/{kind}")[kind]["category"] == "Headrace"

    outputs = server.outputs_of(workflow)
    assert "native ops" in outputs[key_of["PreviewAny"]]["text"][0]
    (saved,) = [image for output in outputs.values() for image in output.get("images", ())]
    assert (server.folder / "output" / saved["filename"]).stat().st_size > 0

    def node_at(key, output, accelerate):
        kind, inputs = workflow[key]["class_type"], dict(workflow[key]["inputs"])
        inputs |= {name: node_at(*it, accelerate) for name, it in inputs.items() if isinstance(it, list)}
        if kind == "KSampler":
            inputs["seed"] += 1  # So that it is not answered from the cache.
        if kind.startswith("Headrace") and accelerate is not fast_model:
            return inputs.get("model") or inputs["vae"]
        return Node(kind, **inputs)[output]

    compare(server, lambda accelerate: node_at(key_of["VAEDecode"], 0, accelerate))


@needs_comfyui
@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    ["", "--bf16-unet", "--fp8_e4m3fn-unet", "--fp8_e5m2-unet", "--disable-dynamic-vram --novram", "--cuda-malloc"],
    ids=lambda flags: flags.rpartition("--")[2] or "default",
)
def test_half_precision_is_as_exact_as_plain(flags, tmp_path):
    flags = flags if HAS_DYNAMIC_VRAM else flags.removeprefix("--disable-dynamic-vram")
    with start(tmp_path, ["--cache-lru", "50", *flags.split()]) as server:
        for sampling in (rows.Sampling("sd15", 768, (2, 4, 32, 24)), rows.Sampling("sdxl", 2048, (1, 4, 32, 24))):
            errors = rows.errors(server, sampling)
            assert 0 < errors["headrace_error"] <= 1.5 * errors["plain_error"]
        assert ("DynamicVRAM support detected" in server.log) == (HAS_DYNAMIC_VRAM and "--novram" not in flags)


@needs_comfyui
@pytest.mark.gpu
def test_unloading_frees_the_weights_after_the_node_is_taken_out(tmp_path):
    with start(tmp_path, ["--cache-classic"]) as server:
        model = load(server, "sd15_full_width")
        assert server.compute(sample(fast_model(model)))[1]["gpu_bytes"] > 2**30
        server.compute(sample(model))
        server.ask("free", {"unload_models": True})
        server.wait_for(lambda: not server.compute(Node("Unused", model=model))[1]["loaded_models"])
        assert server.compute(Node("Unused", model=model))[1]["gpu_bytes"] < 2**27


@needs_comfyui
def test_spilling_turned_on_at_start_up(device, tmp_path):
    flags = [*FLOAT32, *(["--cpu"] if device == "cpu" else [])]
    with start(tmp_path, flags, {"HEADRACE_SPILL": "1GiB"}) as server:
        compare(server, lambda node: sample(node(load(server, "sd15"))))
        assert "spilling to host memory is on" in server.log
        assert "DynamicVRAM support detected" not in server.log


@needs_comfyui
def test_workflows_run_plain_where_headrace_cannot_be_imported(tmp_path):
    (broken := tmp_path / "broken").mkdir()
    (broken / "headrace.py").write_text("raise ImportError('built for another Python')")
    # An editable install has a finder that would come before the path.
    (broken / "sitecustomize.py").write_text(
        "import sys, importlib.machinery as m; sys.meta_path.insert(0, m.PathFinder)"
    )
    paths = os.pathsep.join([str(broken), os.environ.get("PYTHONPATH", "")])
    with start(tmp_path, ["--cpu"], {"PYTHONPATH": paths}) as server:
        text = server.text_of(Node("HeadraceReport", after=sample(fast_model(load(server, "sd15")))))
        assert "built for another Python" in text
        assert server.log.count("Install it into ComfyUI's own Python") == 2  # At start-up, and in this report.


@needs_comfyui
@pytest.mark.skipif("HEADRACE_INSTALL" not in os.environ, reason="HEADRACE_INSTALL names no checkout or wheel")
def test_install_into_comfyuis_environment_adds_only_headrace(tmp_path):
    """Into an environment laid over ComfyUI's, which so stays as it is."""
    environment, python = tmp_path / "venv", str(tmp_path / "venv/bin/python")
    comfyuis_python = os.environ.get("HEADRACE_COMFYUI_PYTHON", sys.executable)
    subprocess.run([comfyuis_python, "-m", "venv", environment], check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    print_path = "import sys; print(*sys.path, sep='\\n')"
    paths = subprocess.check_output([comfyuis_python, "-c", print_path], text=True).splitlines()
    own_paths = subprocess.check_output([python, "-I", "-c", print_path], text=True).splitlines()
    paths = [path for path in paths if path not in ("", str(PACK.parent / "python"), *own_paths)]
    (packages / "comfyui.pth").write_text("\n".join(paths))
    variables, before = {"PYTHONPATH": "", "HEADRACE_COMFYUI_PYTHON": python}, set(packages.iterdir())

    subprocess.run(
        [python, "-m", "pip", "install", os.environ["HEADRACE_INSTALL"]], env=os.environ | variables, check=True
    )
    added = {path.name.partition("-")[0].removesuffix(".libs") for path in set(packages.iterdir()) - before}
    assert added - {"onednn_cpu_gomp", "nanobind_backend"} == {"headrace"}
    with start(tmp_path, [*FLOAT32, *([] if torch.cuda.is_available() else ["--cpu"])], variables) as server:
        compare(server, lambda node: sample(node(load(server, "sd15"))))


def test_pack_keeps_the_registrys_rules():
    for path in pathlib.Path(PACK).glob("*.py"):
        assert not re.search(r"\b(eval|exec)\(|subprocess|\bpip\b", path.read_text()), path
