"""DistributedDataParallel around passes that are replayed from CUDA graphs, in a world of one process."""

import pytest
from helpers import quick_train, same_weights
from torch import distributed

from toughen.utils.distributed import Ranks


@pytest.fixture
def _world_of_one():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("_world_of_one")
@pytest.mark.parametrize("method", ["fast+trades+awp", "fast+lbgat+faat"])
def test_ddp_keeps_the_graphs_and_changes_no_weight(method, gpu, notices, monkeypatch):
    alone = quick_train(method=method, device=gpu)
    monkeypatch.setattr(Ranks, "probe", lambda ranks, optimizer, loss: ranks._parallel_loss(optimizer).probe(loss))
    monkeypatch.setattr(
        Ranks, "backward", lambda ranks, optimizer, loss: ranks._parallel_loss(optimizer).backward(loss, share=1.0)
    )
    wrapped = quick_train(method=method, device=gpu)
    assert same_weights(wrapped.model, alone.model)
    assert not notices()
