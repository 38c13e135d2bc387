"""A weight update must not make the host wait for a GPU. The waits are counted on the CPU."""

import pytest
import torch
from helpers import THREATS, quick_train
from torch.utils._python_dispatch import TorchDispatchMode

from toughen.training.trainer import Trainer


def has_boolean_mask(args):
    for arg in args:
        if isinstance(arg, list) and any(getattr(index, "dtype", None) == torch.bool for index in arg):
            return True
    return False


class HostReads(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = str(func)
        reads_values = any(word in name for word in ("_local_scalar", "nonzero", "equal", "unique"))
        if reads_values or ("index" in name and has_boolean_mask(args)):
            self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize(
    ("method", "most"),
    [
        ("trades+faat", 0),
        ("atta+ikl+awp+ccg", 0),
        ("free+lbgat+dial", 0),
        ("cat+mart+afd", 0),
        ("nfgsm+alp", 0),
        ("fat", 10),
        ("dat", 10),
    ],
)
def test_the_host_never_waits_in_an_update_except_to_size_a_batch(method, most, threat, monkeypatch):
    counts = []
    update = Trainer.update

    def watched(*args):
        with HostReads() as reads:
            update(*args)
        counts.append(reads.count)

    monkeypatch.setattr(Trainer, "update", watched)
    monkeypatch.setattr("toughen.threats.projection_solvers._settled", lambda *_: False)  # as on a GPU
    quick_train(method=method, threat=threat, epochs=2, average=0.9, augment={"crop": 1, "flip": True})
    assert max(counts[1:-1]) <= most  # the last update checks for NaN
