"""`headrace.attention` takes xformers' call, and is differentiable."""

import copy

import pytest
import torch

import headrace
from headrace.measure import relative_error
from headrace.standalone_attention import REPORT
from helpers import FLOAT32_TOLERANCE, LOW_PRECISION_FACTOR, Lambda, assert_close, assert_native

pytestmark = pytest.mark.usefixtures("training")


class LowerTriangularMask:
    pass


class BlockDiagonalMask:
    pass


def plain(query, key, value, attn_bias=None, scale=None):
    """With one axis of heads, as PyTorch's fused kernels, xformers' among them, need."""
    causal = isinstance(attn_bias, LowerTriangularMask)
    by_head = (it.reshape(*it.shape[:2], -1, it.shape[-1]).transpose(1, 2) for it in (query, key, value))
    bias = attn_bias.reshape(len(query), -1, *attn_bias.shape[-2:]) if torch.is_tensor(attn_bias) else None
    result = torch.nn.functional.scaled_dot_product_attention(*by_head, bias, is_causal=causal, scale=scale)
    return result.transpose(1, 2).reshape(*query.shape[:-1], -1)


def with_gradients(function, tensors, dtype, bias=None, **options):
    *given, weights = (it.detach().to(dtype).requires_grad_() for it in tensors)
    result = function(*given, bias.to(dtype) if torch.is_tensor(bias) else bias, **options)
    return result, *torch.autograd.grad(result, given, weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("heads", "bias"),
    [((), None), ((3,), None), ((2, 2), "tensor"), ((3,), "tensor"), ((), "tensor"), ((3,), "causal")],
)
def test_result_and_gradients(device, heads, bias, dtype):
    keys = 70 if bias == "causal" else 77
    tensors = [torch.randn(2, tokens, *heads, 40, device=device).to(dtype) for tokens in (70, keys, keys, 70)]
    if bias == "tensor":
        bias = torch.randn(keys, device=device).to(dtype).expand(2, *heads, 70, keys)
    elif bias == "causal":
        bias = LowerTriangularMask()
    exact = with_gradients(plain, tensors, torch.float64, bias, scale=0.2)
    peer = with_gradients(plain, tensors, dtype, bias, scale=0.2)
    before = REPORT.kernels.total(), REPORT.fallback_ops.total()
    ours = with_gradients(headrace.attention, tensors, dtype, bias, scale=0.2)
    bound = FLOAT32_TOLERANCE if dtype == torch.float32 else LOW_PRECISION_FACTOR * relative_error(peer, exact)
    assert relative_error(ours, exact) <= bound
    assert REPORT.kernels.total() >= before[0] + 2
    assert REPORT.fallback_ops.total() == before[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_loss_of_a_tiny_model_falls_as_with_plain_attention(device, dtype):
    start = torch.nn.ModuleList([torch.nn.Linear(32, 96), torch.nn.Linear(32, 32)]).to(device)
    x = torch.randn(4, 12, 32, device=device)

    def losses(attend):
        """The model learns to copy its input, which it sees only through attention."""
        project, join = model = copy.deepcopy(start)
        optimizer, log = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(40):
            mixed = attend(*project(x).to(dtype).unflatten(2, (3, 2, 16)).unbind(2))
            log.append((join(mixed.flatten(2).float()) - x).square().mean())
            optimizer.zero_grad()
            log[-1].backward()
            optimizer.step()
        return torch.stack(log).detach()

    fallbacks = REPORT.fallback_ops.total()
    ours, theirs = losses(headrace.attention), losses(plain)
    assert ours[-1] < ours[0] / 2
    # The roundings of one step are spread over thousands of numbers, so forty steps add up to about one of them.
    assert relative_error(ours, theirs) <= max(FLOAT32_TOLERANCE, 2 * torch.finfo(dtype).eps)
    assert REPORT.fallback_ops.total() == fallbacks


def test_slices_of_one_tensor_and_a_summed_result(device):
    packed = torch.randn(2, 9, 3, 4, 16, device=device, requires_grad=True)
    results = [torch.autograd.grad(it(*packed.unbind(2)).sum(), packed) for it in (headrace.attention, plain)]
    assert_close(*results)


def test_what_pytorch_does_instead(device):
    query, value = torch.randn(2, 9, 3, 16, device=device), torch.randn(2, 9, 3, 8, device=device)
    assert_close(headrace.attention(query, query, value), plain(query, query, value))
    bias = torch.randn(2, 3, 9, 9, device=device, requires_grad=True)
    ours = headrace.attention(query, query, query, bias)
    exact = plain(*(it.double() for it in (query, query, query, bias)))
    assert_close(*(torch.autograd.grad(it.square().sum(), bias) for it in (ours, exact)))
    assert relative_error(headrace.attention(query, query, query, p=0.5), plain(query, query, query)) > 0.1
    assert headrace.attention(query, query, query, output_dtype=torch.float16).dtype == torch.float16


def test_inside_an_accelerated_model(device):
    model = headrace.accelerate(Lambda(lambda _, x: headrace.attention(x * 2, x, x)))
    x = torch.randn(2, 9, 3, 16, device=device)
    assert_close(model(x), plain(x * 2, x, x))
    assert_native(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: headrace.attention(x, x[:, :, :2], x), r"key \[2, 9, 2, 16\]"),
        (lambda x: headrace.attention(x, x.half(), x), "one dtype"),
        (lambda x: headrace.attention(x, x, x, x), r"must be torch.float32 \[2, 3, 9, 9\]"),
        (lambda x: headrace.attention(x, x, x, BlockDiagonalMask()), "BlockDiagonalMask"),
        (lambda x: headrace.attention(x, x, x, p=2), "dropout"),
    ],
)
def test_bad_call_names_its_cause(call, message):
    with pytest.raises(headrace.Error, match=message):
        call(torch.randn(2, 9, 3, 16))
