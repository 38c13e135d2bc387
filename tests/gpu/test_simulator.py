"""The simulator's own rules. Where a test also runs on a real GPU, it shows that they are that GPU's rules."""

import gc
import warnings
import weakref
from contextlib import contextmanager

import pytest
import torch
from helpers import blobs, quick_train
from simulated_gpu import Gpu, SilentFault, simulate

import toughen


@contextmanager
def refused(error, match):
    """Expect the GPU to raise. The simulated one must then not hold it against the test."""
    with pytest.raises(error, match=match):
        yield
    if Gpu.current is not None:
        Gpu.current.errors.clear()


def record(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


BROKEN_RULES = {
    "add": (lambda x: x + torch.ones(4), "same device"),
    "write": (lambda x: torch.tensor(1.0).add_(x[0]), "same device"),
    "cat": (lambda x: torch.cat([x, x.cpu()]), "same device"),
    "index": (lambda x: torch.ones(4)[x.long()], "indices should be"),
    "host-generator": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    "gpu-generator": (lambda x: torch.rand(1, generator=torch.Generator(x.device)), "generator"),
    "numpy": (lambda x: x.numpy(), "numpy"),
}


@pytest.mark.parametrize(("work", "message"), BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_the_host_and_the_gpu_do_not_mix(work, message, gpu):
    with refused((RuntimeError, TypeError), message):
        work(torch.ones(4, device=gpu))


WAITS = {
    "item": (lambda x: x[0].item(), True),
    "tolist": (lambda x: x.tolist(), True),
    "to-host": (lambda x: x.cpu(), True),
    "from-host": (lambda x: x.new_tensor([1.0]), True),
    "mask": (lambda x: x[x > 0], True),
    "list-index": (lambda x: x[[0, 1]], True),
    "nonzero": (lambda x: x.nonzero(), True),
    "masked-number": (lambda x: x.__setitem__(x > 0, 2.0), False),
    "host-scalar": (lambda x: x * torch.tensor(2.0), False),
    "where": (lambda x: x.where(x > 0, 0.0), False),
    "one-hot": (lambda x: torch.nn.functional.one_hot(x.long(), 2), False),
    "pinned": (lambda x: torch.ones(4).pin_memory().to(x.device, non_blocking=True), False),
}


@pytest.mark.parametrize(("work", "waits"), WAITS.values(), ids=WAITS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_makes_the_host_wait(work, waits, mode, gpu):
    x = torch.ones(4, device=gpu)
    with warnings.catch_warnings(record=True, action="always") as caught, mode():
        torch.cuda.set_sync_debug_mode("warn")
        work(x)
        torch.cuda.set_sync_debug_mode("default")
    assert any("called a synchronizing" in str(warning.message) for warning in caught) == waits


def test_a_gradient_goes_back_to_the_device_of_its_tensor(gpu):
    x = torch.ones(4, requires_grad=True)
    x.to(gpu).square().sum().backward()
    assert x.grad.is_cpu
    assert x.grad.tolist() == [2] * 4


def test_a_capture_computes_nothing_and_a_replay_runs_no_python(gpu):
    total = torch.zeros(4, device=gpu)
    steps = [1.0]
    graph, noise = record(lambda: torch.rand_like(total.add_(steps[0])))
    assert not total.any()
    steps[0] = 5.0
    graph.replay()
    first_noise = noise.clone()
    graph.replay()
    assert total.tolist() == [2] * 4
    assert not torch.equal(noise, first_noise)


def test_graphs_in_one_pool_overwrite_each_others_results(gpu):
    x = torch.ones(4, device=gpu)
    first, _ = record(lambda: (x + 1) * 3)
    second = torch.cuda.CUDAGraph()
    with torch.cuda.graph(second, first.pool()):
        result = x + 9  # in the block of the first graph's `x + 1`
    second.replay()
    assert result.tolist() == [10] * 4
    first.replay()
    assert result.tolist() == [2] * 4


def test_a_wait_under_capture_is_refused(simulator):
    x = torch.ones(4, device="cuda")
    with refused(RuntimeError, "stream is capturing"):
        record(lambda: x.sum().item())


def test_a_graph_that_reads_freed_memory_is_caught(simulator):
    inputs = [torch.ones(4, device="cuda")]
    graph, _ = record(lambda: inputs[0] + 1)
    inputs[0] = inputs[0].clone()
    with pytest.raises(SilentFault, match="freed memory"):
        graph.replay()


def test_a_non_blocking_copy_must_be_waited_for(simulator):
    on_host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream().record_event()
    with pytest.raises(SilentFault, match="without waiting"):
        on_host.tolist()
    copied.synchronize()
    assert on_host.tolist() == [1] * 4
    on_host.to("cuda", non_blocking=True)
    with pytest.raises(SilentFault, match="overwrites"):
        on_host.zero_()


@pytest.mark.simulated_gpu(total_memory=1000)
def test_a_graph_holds_its_memory_until_it_is_dropped(simulator):
    x = torch.ones(100, device="cuda")
    graph, _ = record(lambda: (x + 1).sum())
    assert (torch.cuda.memory_allocated(), torch.accelerator.get_memory_info()) == (404, (196, 1000))
    with pytest.raises(torch.OutOfMemoryError):
        x.clone()
    del graph
    assert torch.equal(x.clone(), x)


def test_tf32_rounds_a_product_only_where_it_is_allowed(gpu):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    x = torch.rand(256, 256, device=gpu)
    errors = {}
    before = torch.backends.cuda.matmul.fp32_precision
    for precision in ("tf32", "ieee"):
        torch.backends.cuda.matmul.fp32_precision = precision
        errors[precision] = (x @ torch.eye(256, device=gpu) - x).abs().max()
    torch.backends.cuda.matmul.fp32_precision = before
    assert errors["ieee"] == 0
    assert 2**-13 < errors["tf32"] <= 2**-10


@pytest.mark.simulated_gpu(capability=(6, 0))
def test_a_gpu_without_kernels_cannot_compute(simulator):
    with refused(torch.AcceleratorError, "no kernel image"):
        torch.ones(4, device="cuda")


@pytest.mark.simulated_gpu
@pytest.mark.skipif(torch.accelerator.is_available(), reason="the simulator needs a process without a real GPU")
def test_nothing_keeps_a_patched_function_afterwards(tmp_path):
    """A table of torch's that held one would change the tests that come later."""
    with simulate(Gpu()):
        patched = weakref.ref(torch.empty)
        quick_train("smallcnn", method="natural", epochs=1, device="cuda", out=tmp_path)
        toughen.evaluate(tmp_path, blobs(4), attacks="fgsm", progress=False)
    gc.collect()
    assert patched() is None
    assert not torch.cuda.is_available()
    assert "device" not in vars(torch.Tensor)
