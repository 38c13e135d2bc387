import gc
import itertools
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import toughen.utils.random
from toughen.utils.process import limit_hub_timeout

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# The thread count changes the rounding, so the tests and the processes that they start all use one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
limit_hub_timeout()


def pytest_collection_finish():
    """Spare each later garbage collection the walk through the imported libraries, which takes 0.2 s."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton lists its frozen objects as leaks


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    toughen.utils.random._fresh_seeds = itertools.count()  # or unseeded attacks would depend on the tests' order


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c():
    """A shell starts background jobs with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOUGHEN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if "TOUGHEN_TEST_DATA" not in os.environ:
        pytest.skip("TOUGHEN_TEST_DATA is not set")
    return Path(os.environ["TOUGHEN_TEST_DATA"])


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def simulator(request, monkeypatch):
    """A simulated GPU. The arguments of the test's `simulated_gpu` mark are its hardware.

    The test fails if it leaves a broken rule in `errors`, as toughen's fallbacks catch most exceptions.
    """
    from simulated_gpu import Gpu, simulate

    if torch.accelerator.is_available():
        pytest.skip("the simulator needs a process without a real GPU")
    with simulate(Gpu(**request.node.get_closest_marker("simulated_gpu").kwargs)) as simulated:
        torch.manual_seed(0)
        yield simulated
        monkeypatch.undo()  # or undoing a patch of a simulated function would bring that function back
    assert not simulated.errors


@pytest.fixture
def gpu(request):
    """The device of a real GPU where there is one, and else that of a simulated one."""
    kind = request.node.get_closest_marker("simulated_gpu").kwargs.get("kind", "cuda")
    if torch.get_device_module(kind).is_available():
        return torch.device(kind, 0)
    return request.getfixturevalue("simulator").device


def pytest_itemcollected(item):
    if {"gpu", "simulator"} & set(item.fixturenames) and not item.get_closest_marker("simulated_gpu"):
        item.add_marker("simulated_gpu")


@pytest.fixture
def notices(caplog):
    """A function that returns the lines that toughen has logged."""
    return lambda: [record.getMessage() for record in caplog.records if record.name == "toughen"]
