"""What only a GPU has: streams, allocators, CUDA graphs, TF32 and tensors past 2^31 elements."""

import os
import subprocess
import sys

import pytest
import torch

import headrace
import tiny_models
from headrace.bench.workloads import VAE
from headrace.measure import relative_error
from helpers import FLOAT32_TOLERANCE, LOW_PRECISION_FACTOR, assert_close, assert_native, twins
from tiny_models import denoise, unet_inputs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("inference")]


def test_work_is_ordered_on_whichever_stream_the_caller_uses():
    plain, model = twins(tiny_models.unet().cuda())
    sample, *rest = unet_inputs(model, 16, 16)
    torch.cuda.synchronize()
    results = []
    for index, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()] * 2):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000 // (index + 1))
            results.append(denoise(model, sample + index, *rest) * 1)
    torch.cuda.synchronize()
    assert_close(results, [denoise(plain, sample + index, *rest) for index in range(6)])
    assert headrace.report(model).graph_launches == 5


@pytest.mark.parametrize(
    "setting", [{"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, {"HEADRACE_FORCE_SM80": "1"}], ids=str
)
def test_unet_in_a_process_with(setting):
    tests = f"{os.path.dirname(__file__)}/test_stable_diffusion.py"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"{tests}::test_unet", "-k", "odd and sdxl"]
    run = subprocess.run(command, env=os.environ | setting, capture_output=True, text=True)
    assert "3 passed" in run.stdout, run.stdout


def test_moving_the_model_off_the_card_and_back_keeps_its_plan():
    model = headrace.accelerate(tiny_models.unet().cuda())
    inputs = unet_inputs(model, 8, 8)
    expected = [denoise(model, *inputs) for _ in range(3)][-1]
    allocated = torch.cuda.memory_allocated()
    model.cpu()
    assert torch.cuda.memory_allocated() < allocated - sum(weight.nbytes for weight in model.parameters()) // 2
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="device"):
        denoise(model, *inputs)
    model.cuda()
    assert all(torch.equal(denoise(model, *inputs), expected) for _ in range(3))


def test_callers_own_cuda_graph_gets_plain():
    model = headrace.accelerate(torch.nn.Linear(8, 8).cuda())
    x, graph = torch.randn(4, 8, device="cuda"), torch.cuda.CUDAGraph()
    with headrace.api.plain(model):
        model(x)
    with torch.cuda.graph(graph):
        result = model(x)
    x.normal_()
    graph.replay()
    assert_close(result, model(x))


@pytest.mark.parametrize("large", [False, True])
def test_tf32_is_used_only_for_large_work_and_where_the_host_has_it_on(large):
    plain, model = twins((VAE.build(torch.device("cuda")).float() if large else tiny_models.vae()).cuda())
    latent = torch.randn(1, 4, 32, 32, device="cuda")
    truth = plain.decode(latent).sample
    assert_close(model.decode(latent).sample, truth)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        ours, theirs = (relative_error(it.decode(latent).sample, truth) for it in (model, plain))
    assert ours <= LOW_PRECISION_FACTOR * theirs
    assert (ours > FLOAT32_TOLERANCE) == large


def test_batch_past_two_to_the_31_elements_matches_one_picture_at_a_time():
    vae = headrace.accelerate(tiny_models.vae().cuda().half())
    latents = torch.randn(520, 4, 64, 64, device="cuda").half()
    assert latents.shape[0] * 16 * 512 * 512 > 2**31
    pictures = vae.decode(latents).sample
    for index in (0, 511, 512, 519):
        # Another batch size may choose other kernels, which round differently in float16.
        assert relative_error(pictures[index], vae.decode(latents[index : index + 1]).sample[0]) < 5e-3
    assert_native(vae)
