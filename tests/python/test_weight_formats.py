"""Weights stored in 8-bit floats or in GGUF's blocks stay so, and are unpacked by the engine a layer at a time."""

import copy

import diffusers
import gguf
import numpy as np
import peft
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch import nn

import headrace
import tiny_transformers
from changes import Twins, differ, load_lora, lora, small_pipeline
from headrace.measure import relative_error
from helpers import LOW_PRECISION_FACTOR, Lambda, assert_close, assert_native, twins

pytestmark = pytest.mark.usefixtures("inference")
both_formats = pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)

# Where each kind of block has its float16 scales. Any bits will do for the rest.
SCALE_OFFSETS = {"Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2]}
SCALE_OFFSETS |= {"Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def stored(model):
    return {name: (it.dtype, it.data_ptr()) for name, it in model.named_parameters()}


@both_formats
def test_every_float8_code(device, storage):
    codes = torch.arange(256, device=device).to(torch.uint8).view(storage)
    model = headrace.accelerate(Lambda(lambda _, x: (x.float(), x.half(), x.bfloat16())))
    for result in model(codes):
        torch.testing.assert_close(result, codes.to(result.dtype), rtol=0, atol=0, equal_nan=True)
    assert_native(model)


def test_float8_that_would_have_to_be_written_is_left_to_pytorch(device):
    def forward(_, x):
        return nn.functional.pad(x, (1, 1)).float(), (x.float() * 2).to(x.dtype).float()

    x = torch.randn(4, 8, device=device).to(torch.float8_e4m3fn)
    with pytest.warns(headrace.HeadraceWarning, match="pad, to"):
        result = headrace.accelerate(Lambda(forward))(x)
    assert_close(result, forward(None, x))


@both_formats
def test_layerwise_casting_with_a_lora_switched_on_top(device, storage):
    pair = Twins(small_pipeline(device))
    files, full = [lora(pair.plain, seed) for seed in (1, 2)], pair.paint()
    pair.do(lambda pipe: pipe.unet.enable_layerwise_casting(storage, torch.float32))
    before = stored(pair.ours.unet)
    pictures = [full, pair.paint()]
    assert pair.counts() == (2, 2)
    assert stored(pair.ours.unet) == before
    assert pair.ours.unet.conv_in.weight.dtype == storage
    for weights in files:
        pair.do(load_lora(weights, "a"))
        # peft gives an adapter the dtype of the layer that it adapts.
        pair.do(
            lambda pipe: [it.float() for name, it in pipe.unet.named_modules() if name.endswith(("lora_A", "lora_B"))]
        )
        pictures.append(pair.paint())
        pair.do(lambda pipe: pipe.unload_lora_weights())
    assert differ(*pictures)
    assert torch.equal(pair.paint(), pictures[1])
    assert pair.counts()[1] == 3


@both_formats
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fidelity_of_float8_weights(device, storage, dtype):
    plain = tiny_transformers.flux().to(device, dtype)
    truth = copy.deepcopy(plain).float()
    inputs = [{name: it.to(dtype) for name, it in tiny_transformers.flux_inputs(plain)[0].items()}]
    model = headrace.accelerate(copy.deepcopy(plain))
    for it, compute in ((truth, torch.float32), (plain, dtype), (model, dtype)):
        it.enable_layerwise_casting(storage, compute)
    expected = tiny_transformers.denoise(truth, {name: it.float() for name, it in inputs[0].items()})
    ours, again, theirs = (
        relative_error(tiny_transformers.denoise(it, *inputs), expected) for it in (model, model, plain)
    )
    assert ours == again <= LOW_PRECISION_FACTOR * theirs
    assert headrace.report(model).replays == 1
    assert_native(model)


def replacing(module, x):
    module.layer.weight.data = module.layer.weight.data * 2
    return module.layer(x)


def borrowing(module, x):
    kept = module.layer.weight.data
    module.layer.weight.data = kept.clone()
    module.layer.weight.data += 1
    y = module.layer(x)
    module.layer.weight.data = kept
    return y


def cast_around_a_fallback(module, x):
    module.layer.double()
    y = module.layer(x.to(module.layer.weight)).sort().values
    module.layer.float()
    return y


@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
@pytest.mark.parametrize(("forward", "replays"), [(replacing, 0), (borrowing, 2), (cast_around_a_fallback, 0)])
def test_other_assignments_to_a_weights_data(device, forward, replays):
    plain, model = twins(Lambda(forward, layer=nn.Linear(8, 8)).to(device))
    for _ in range(3):
        x = torch.randn(4, 8, device=device)
        assert_close(model(x), plain(x))
        assert torch.equal(model.layer.weight, plain.layer.weight)
    assert headrace.report(model).replays == replays


def random_blocks(kind, rows, columns, seed):
    """As GGUF stores a matrix, with a deviation of about 1 / sqrt(columns)."""
    quant_type = gguf.GGMLQuantizationType[kind]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[quant_type]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (rows * columns // block_size, block_bytes), dtype=np.uint8)
    scales = generator.uniform(0.5, 1, (len(blocks), 1)) * 1e-3
    for _ in range(2):
        for offset in SCALE_OFFSETS[kind]:
            blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
        scales /= np.sqrt(np.mean(gguf.dequantize(blocks, quant_type) ** 2) * columns)
    return blocks.reshape(rows, -1), quant_type


def quantised_layer(kind, seed, dtype, width=256):
    blocks, quant_type = random_blocks(kind, width, width, seed)
    layer = GGUFLinear(width, width, bias=True, compute_dtype=dtype)
    layer.weight = GGUFParameter(torch.from_numpy(blocks), quant_type=quant_type)
    return layer


@pytest.mark.parametrize("kind", SCALE_OFFSETS)
def test_gguf_blocks_give_diffusers_weights(device, kind):
    layer = quantised_layer(kind, 0, torch.float32).to(device)
    x = torch.eye(256, device=device)
    expected = layer(x)
    headrace.accelerate(layer)
    for _ in range(2):
        assert_close(layer(x), expected)
    assert headrace.report(layer).replays == 1
    assert_native(layer)
    other = quantised_layer(kind, 1, torch.float32).to(device)
    layer.weight, layer.bias = other.weight, other.bias
    assert_close(layer(x), other(x))
    assert headrace.report(layer).captures == 1


@pytest.mark.parametrize("kind", ["Q4_K", "float8"])
def test_only_a_layer_or_two_are_unpacked_at_a_time(device, kind):
    if kind == "float8":
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))).to(device)
        diffusers.hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
    else:
        model = nn.Sequential(*(quantised_layer(kind, seed, torch.float32) for seed in range(16))).to(device)
    x = torch.randn(4, 256, device=device)
    expected = model(x)
    assert_close(headrace.accelerate(model)(x), expected)
    weight_bytes = sum(weight.nbytes for weight in model.parameters()) if device == "cuda" else 0
    assert headrace.report(model).peak_bytes - weight_bytes < 3 * 256 * 256 * 4
    assert_native(model)


def test_gguf_file_with_a_lora_switched_on_top(device, tmp_path):
    model = tiny_transformers.flux(width=256)
    model.save_config(tmp_path)
    writer = gguf.GGUFWriter(tmp_path / "flux.gguf", "flux")
    for seed, (name, weight) in enumerate(model.state_dict().items()):
        if weight.dim() == 2 and "transformer_blocks" in name:
            blocks, quant_type = random_blocks(["Q8_0", "Q4_K", "Q6_K"][seed % 3], *weight.shape, seed)
            writer.add_tensor(name, blocks, raw_dtype=quant_type)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()

    def load():
        config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
        return (
            type(model)
            .from_single_file(str(tmp_path / "flux.gguf"), config=str(tmp_path), quantization_config=config)
            .to(device)
        )

    plain, ours = load(), headrace.accelerate(load())
    inputs, before = tiny_transformers.flux_inputs(plain), stored(ours)
    assert ours.transformer_blocks[0].attn.to_q.weight.dtype == torch.uint8

    def denoise():
        results = [tiny_transformers.denoise(it, *inputs) for it in (ours, ours, plain)]
        assert_close(results[:2], results[2:] * 2)
        return results[0]

    results = [denoise()]
    for seed in (1, 2):
        for it in (plain, ours):
            torch.manual_seed(seed)
            it.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v", "proj_mlp"], init_lora_weights=False))
        results.append(denoise())
        plain.unload_lora(), ours.unload_lora()
    assert differ(*results)
    assert torch.equal(denoise(), results[0])
    assert stored(ours) == before
    report = headrace.report(ours)
    assert report.plans == 2
    assert report.replays >= 4
    assert_native(ours)
