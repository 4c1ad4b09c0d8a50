"""The Flux and SD3 transformers and their VAEs run natively, within the fidelity rule."""

import pytest
import torch

import headrace
import tiny_transformers as tiny
from helpers import assert_close, assert_faithful, assert_native, twins

pytestmark = pytest.mark.usefixtures("inference")
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
every_model = pytest.mark.parametrize(
    ("make", "make_inputs"),
    [(tiny.flux, tiny.flux_inputs), (tiny.sd3, tiny.sd3_inputs), (lambda: tiny.sd3("3.5"), tiny.sd3_inputs)],
    ids=["flux", "sd3", "sd3.5"],
)


@every_dtype
@every_model
def test_transformer(device, dtype, make, make_inputs):
    model = make().to(device)
    assert_faithful(model, tiny.denoise, make_inputs(model), dtype)
    report = headrace.report(model)
    assert (report.captures, report.replays, report.plans) == (1, 2, 1)


@every_model
def test_sizes_in_any_order(device, make, make_inputs):
    plain, model = twins(make().to(device))
    for size in [(4, 4), (2, 10), (4, 4)]:
        inputs = make_inputs(model, *size)
        assert_close(tiny.denoise(model, *inputs), tiny.denoise(plain, *inputs))
    assert_native(model)
    assert headrace.report(model).captures == 2


@every_dtype
def test_vae(device, dtype):
    def there_and_back(vae, image):
        return vae.decode(vae.encode(image).latent_dist.mode()).sample

    assert_faithful(tiny.vae().to(device), there_and_back, [torch.randn(1, 3, 20, 12, device=device)], dtype)
