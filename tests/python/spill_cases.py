"""What test_spill.py checks on the GPU. The allocator is chosen once for each process, so each case is a program."""

import sys
import threading
import time

import pytest
import torch
from torch.cuda import memory_allocated  # Imported before enable(), as a library might.

import headrace
from headrace import spill
from headrace.bench.card import card_with_only

MIB = 2**20
GPU = torch.device("cuda", 0)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def shrink_card(mib):
    torch.cuda.set_per_process_memory_fraction(mib * MIB / torch.cuda.mem_get_info()[1])


def counting(mib, start=0):
    return torch.arange(start, start + mib * MIB // 4, dtype=torch.int32, device=GPU)


def is_counting(tensor, start=0):
    return torch.equal(tensor.cpu(), torch.arange(start, start + len(tensor), dtype=torch.int32))


def stall():
    """Keeps the current stream busy while the host runs ahead."""
    torch.cuda._sleep(500_000_000)


@case
def statistics_work():
    assert memory_allocated() == 0
    torch.cuda.reset_peak_memory_stats()
    large, small = counting(64), torch.empty(100, dtype=torch.uint8, device=GPU)
    assert torch.empty(0, device=GPU).data_ptr() == 0
    assert memory_allocated() == torch.accelerator.memory_allocated() == 64 * MIB + 512
    address = large.data_ptr()
    del large
    stats = torch.cuda.memory_stats()
    assert stats["active_bytes.all.current"] == 512
    assert stats["requested_bytes.small_pool.current"] == len(small)
    assert stats["reserved_bytes.all.current"] == torch.cuda.memory_reserved() >= 64 * MIB
    assert counting(64).data_ptr() == address
    assert torch.cuda.memory_stats()["num_device_alloc"] == stats["num_device_alloc"]
    assert torch.cuda.max_memory_allocated() == 64 * MIB + 512
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.max_memory_allocated() == 512
    assert torch.cuda.max_memory_reserved() == 16 * MIB
    assert "Allocated memory" in torch.cuda.memory_summary()
    assert torch.cuda.get_per_process_memory_fraction() == 1


@case
def spilled_tensors_copy_and_compute():
    shrink_card(64)
    straddling, on_host = counting(96), counting(96, start=5)
    assert spill.status().spilled_bytes == 128 * MIB
    assert is_counting(straddling)
    assert is_counting(on_host, start=5)
    assert on_host[-1].item() == len(on_host) + 4
    assert torch.equal(straddling + 5, on_host)
    for tensor in (straddling, on_host):
        expected = torch.randint(100, tensor.shape, dtype=torch.int32)
        for source in (expected, expected.pin_memory(), expected.to(GPU)):
            tensor.zero_()
            stall()
            tensor.copy_(source, non_blocking=True).add_(1)
            assert torch.equal(tensor.clone().cpu(), expected + 1)
            stall()
            assert torch.equal(tensor.add_(1).cpu(), expected + 2)


@case
def training_gives_the_same_bits():
    def train():
        torch.manual_seed(0)
        layers = (torch.nn.Conv2d(64, 64, 3), torch.nn.GroupNorm(8, 64), torch.nn.Linear(126, 64))
        model = torch.nn.Sequential(*layers).to(GPU, torch.bfloat16)
        hidden = model(torch.randn(8, 64, 128, 128, device=GPU, dtype=torch.bfloat16))
        torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden).square().mean().backward()
        return [parameter.grad.cpu() for parameter in model.parameters()]

    torch.backends.cudnn.deterministic = True
    expected = train()
    torch.cuda.empty_cache()
    shrink_card(0)
    assert all(map(torch.equal, train(), expected))
    assert spill.status().peak_spilled_bytes > 0


@case
def too_much_is_refused_and_the_next_call_works():
    spill.enable(host_limit="128MiB")
    shrink_card(64)
    for mib in (256, 2**30):
        with pytest.raises(torch.OutOfMemoryError, match=rf"Tried to allocate {mib} MiB.*the limit is 128 MiB"):
            torch.empty(mib * MIB, dtype=torch.uint8, device=GPU)
    assert spill.status().host_bytes == 0
    assert is_counting(counting(192))
    assert torch.cuda.memory_stats()["num_ooms"] == 2


@case
def record_stream_delays_reuse():
    side = torch.cuda.Stream()
    source, copy = counting(32), counting(32, start=1)
    source.clone().zero_()  # Loading a kernel may wait for the GPU, so it happens here.
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stall()
        copy.copy_(source)
    source.record_stream(side)
    address = source.data_ptr()
    del source
    other = torch.zeros_like(copy)
    torch.cuda.synchronize()
    assert is_counting(copy)
    assert address in (other.data_ptr(), torch.empty_like(copy).data_ptr())


@case
def threads_share_a_small_card():
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            for step in range(20):
                tensor = torch.full(((1 + (step + number) % 5) * 2 * MIB,), number, device=GPU, dtype=torch.int32)
                right.append(bool((tensor + step == number + step).all()))

    shrink_card(64)
    right = []
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 80
    assert spill.status().peak_spilled_bytes > 0


@case
def a_graph_survives_spilling_and_moving_back():
    shrink_card(256)
    source = counting(32)
    ballast = counting(208)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (source + 1) + 2
    assert spill.status().spilled_bytes > 0
    bystander = counting(64, start=7)
    graph.replay()
    assert is_counting(result, start=3)

    del ballast
    torch.cuda.empty_cache()
    assert spill.status().spilled_bytes == 0
    source += 10
    graph.replay()
    assert is_counting(result, start=13)
    assert is_counting(bystander, start=7)

    del graph, result, source, bystander
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 32 * MIB  # The random generator keeps its state for graphs.


@case
def blocks_move_back_unasked_but_not_under_another_thread():
    def spin():
        while not may_rest.is_set():
            time.sleep(0.01)
        may_end.wait()

    may_rest, may_end = threading.Event(), threading.Event()
    threading.Thread(target=spin, daemon=True).start()
    shrink_card(128)
    ballast, spilled = counting(128), counting(64)
    address = spilled.data_ptr()
    del ballast
    torch.cuda.empty_cache()
    assert spill.status().spilled_bytes == 64 * MIB

    may_rest.set()
    steps = 0
    while spill.status().spilled_bytes and steps < 600:
        spilled += torch.ones(1, dtype=torch.int32, device=GPU)
        steps += 1
        time.sleep(0.05)
    assert spill.status().moved_back_bytes == 64 * MIB
    assert spilled.data_ptr() == address
    assert is_counting(spilled, start=steps)


@case
def cudnn_benchmark_works():
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    layer, picture = torch.nn.Conv2d(16, 16, 3), torch.randn(2, 16, 32, 32)
    expected = layer(picture)
    torch.testing.assert_close(layer.to(GPU)(picture.to(GPU)).cpu(), expected, atol=1e-4, rtol=1e-4)


@case
def compiled_graphs_work_on_host_pages():
    shrink_card(0)
    function = torch.compile(lambda tensor: tensor * 2 - tensor + 1, mode="reduce-overhead")
    for start in range(3):
        assert is_counting(function(counting(4, start)), start + 1)


@case
def libraries_start_on_a_really_full_card():
    with card_with_only(1024 * MIB, GPU):
        tensor = counting(1536)
        assert spill.status().spilled_bytes >= 512 * MIB
        picture = torch.ones(1, 64, 64, 64, device=GPU, dtype=torch.float16)
        assert (picture @ picture == 64).all()
        assert (torch.nn.functional.conv2d(picture, picture[0, :, :, :1, None].contiguous()) == 64).all()
        assert is_counting(tensor)


@case
def an_accelerated_model_gets_room_on_a_full_card():
    layers = (torch.nn.Linear(64, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 64))
    model, tokens = torch.nn.Sequential(*layers).to(GPU).half(), torch.randn(65536, 64, device=GPU).half()
    with torch.no_grad():
        expected = model(tokens).cpu()
        torch.cuda.empty_cache()
        with card_with_only(1024 * MIB, GPU):
            ballast = counting(1024)
            result = headrace.accelerate(model)(tokens).cpu()
    assert headrace.report(model).native_ops > 0
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=2e-3)
    assert is_counting(ballast)


if __name__ == "__main__":
    spill.enable()
    CASES[sys.argv[1]]()
