"""The processes that torchrun starts. With one process, everything here does nothing."""

import atexit
import io
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed
from torch.distributed.rendezvous import rendezvous
from torch.optim import Optimizer

from toughen.utils.data_parallel import DataParallelLoss
from toughen.utils.errors import ToughenError
from toughen.utils.heartbeat import heartbeat, silence_limit

# A dead rank is found by its heartbeat. These limit the wait for one that is alive.
_HOST_TIMEOUT = timedelta(days=1)  # one rank's share of an evaluation can take that much longer than another's
_TIMEOUT = timedelta(minutes=30)  # to start, and within an update, where such a wait means that a GPU hangs


@dataclass
class Ranks:
    """This process's place among all, and their collective operations.

    Every rank must make the same calls in the same order. Only `gathered`, `on_leader` and `require_same` send
    pickled objects, so they are not for the work of each batch.

    Attributes:
        rank: The number of this process. Rank 0 is the leader.
        count: The number of processes, or world size.
        share: The fraction of the present batch that this rank holds.
        exchanges: The number of collective operations so far, not counting those of `on_leader`.
        host_group: Carries plain values through gloo, so that they never wait for a GPU.
    """

    rank: int = 0
    count: int = 1
    share: float = 1.0
    exchanges: int = 0
    host_group: distributed.ProcessGroup | None = None
    _losses: WeakKeyDictionary[Optimizer, DataParallelLoss] = field(default_factory=WeakKeyDictionary, repr=False)

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which writes the files and prints for all."""
        return self.rank == 0

    def gathered[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. It must hold no GPU tensor."""
        values = [value] * self.count
        if self.count > 1:
            self.exchanges += 1
            distributed.all_gather_object(values, value, self.host_group)
        return values

    def gathered_numbers(self, *numbers: float) -> list[list[float]]:
        """Return every rank's `numbers`, in rank order."""
        if self.count == 1:
            return [list(numbers)]
        self.exchanges += 1
        table = torch.zeros(self.count, len(numbers), dtype=torch.float64, device="cpu")
        table[self.rank] = table.new_tensor(numbers)
        distributed.all_reduce(table, group=self.host_group)
        return table.tolist()

    def gathered_states(self, state: dict[str, Any]) -> list[dict[str, Any]]:
        """Return a copy on the CPU of every rank's `state`, in rank order. It holds what a checkpoint may hold."""
        file = io.BytesIO()
        torch.save(state, file)
        own_bytes = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        files = [io.BytesIO(data.numpy().tobytes()) for data in self._rows_by_rank(own_bytes, self.host_group)]
        return [torch.load(file, "cpu", weights_only=True) for file in files]

    def on_leader[T](self, work: Callable[[], T]) -> T:
        """Call `work` on the leader only. Every rank returns its result, or raises its `ToughenError`."""
        if self.count == 1:
            return work()
        message: list[Any] = [None]
        if self.leads:
            try:
                message = [work()]
            except ToughenError as error:
                message = [error]
        distributed.broadcast_object_list(message, group=self.host_group)
        if isinstance(message[0], ToughenError):
            raise message[0]
        result: T = message[0]
        return result

    def require_same(self, what: str, value: object) -> None:
        """Raise unless every rank has the same `value`. The message calls it `what`."""
        if any(other != value for other in self.gathered(value)):
            raise ToughenError(f"The processes have different {what}; start each with the same command and files.")

    def joined(self, rows: Tensor) -> Tensor:
        """Return the rows of all ranks, concatenated in rank order."""
        if self.count == 1:
            return rows
        return torch.cat(self._rows_by_rank(rows, group=None))

    def _rows_by_rank(self, rows: Tensor, group: distributed.ProcessGroup | None) -> tuple[Tensor, ...]:
        if self.count == 1:
            return (rows,)
        counts = [int(count) for (count,) in self.gathered_numbers(len(rows))]
        all_rows = rows.new_zeros(sum(counts), *rows.shape[1:])
        all_rows.split(counts)[self.rank].copy_(rows)
        distributed.all_reduce(all_rows, group=group)
        return torch.split(all_rows, counts)

    def average(self, means: Iterable[Tensor]) -> None:
        """Turn means over this rank's images into means over the whole batch, in place."""
        if self.count > 1:
            self._exchange_flattened(means, lambda flat: distributed.all_reduce(flat.mul_(self.share)))

    def backward(self, optimizer: Optimizer, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Return `compute_loss()`, and give the parameters of `optimizer` their mean gradient over the whole batch.

        Args:
            optimizer: Its parameters are equal on every rank.
            compute_loss: Returns a mean over this rank's images.
        """
        if self.count == 1:
            loss = compute_loss()
            loss.backward()
            return loss
        parallel_loss = self._parallel_loss(optimizer)
        try:
            return parallel_loss.backward(compute_loss, self.share)
        finally:
            self.exchanges += parallel_loss.has_exchanged

    def probe(self, optimizer: Optimizer, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Return `compute_loss()`, whose gradients stay on this rank. The arguments are those of `backward`."""
        if self.count == 1:
            return compute_loss()
        return self._parallel_loss(optimizer).probe(compute_loss)

    def _parallel_loss(self, optimizer: Optimizer) -> DataParallelLoss:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        known = self._losses.get(optimizer)
        if known is None or not set(weights) <= set(known.parameters):  # a part may unfreeze or add some
            self._losses[optimizer] = DataParallelLoss(weights)
        return self._losses[optimizer]

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """Broadcast the leader's values of `tensors` to every rank, in place."""
        if self.count > 1:
            self._exchange_flattened(tensors, lambda flat: distributed.broadcast(flat, 0))

    @torch.no_grad()
    def _exchange_flattened(self, tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
        """Apply an in-place `collective` to `tensors`, with one call for all those of a dtype."""
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        for group in by_dtype.values():
            self.exchanges += 1
            flat = torch.cat([tensor.flatten() for tensor in group])
            collective(flat)
            sizes = [tensor.numel() for tensor in group]
            for tensor, values in zip(group, flat.split(sizes), strict=True):
                tensor.copy_(values.view_as(tensor))


def under_torchrun() -> bool:
    """Return whether this is one of several processes that torchrun started."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ


def is_leader() -> bool:
    """Return whether this process is rank 0, or the only one."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def own_device(name: str) -> str:
    """Return the device that `name` means for this rank: under torchrun, each has a GPU of its own or the CPU."""
    if not under_torchrun():
        return name
    if name == "cuda" or (name == "auto" and torch.cuda.is_available()):
        return f"cuda:{os.environ['LOCAL_RANK']}"
    if name == "auto" and torch.mps.is_available():
        return "cpu"
    return name


@contextmanager
def joining(device: torch.device, wanted: bool = True) -> Iterator[Ranks]:
    """Join torchrun's other processes, and yield this one's place among them.

    The process group is kept for later calls, and one that the caller has made is used as it is. If another rank
    dies or goes silent within the context, this process ends.

    Args:
        device: This process's device.
        wanted: If false, this process works alone even under torchrun.
    """
    if not (wanted and under_torchrun()):
        yield Ranks()
        return
    if device.type == "mps":
        raise ToughenError("torch cannot join processes on Apple's GPU; start one process, or use the device cpu.")
    limit = silence_limit()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if not distributed.is_initialized():
            _init_process_group(backend_for(device))
        host_group = _gloo_group(distributed.group.WORLD, "host", _HOST_TIMEOUT)
        distributed.barrier(host_group)  # a rank that is still in the caller's own code has no heartbeat
        with heartbeat(_gloo_group(distributed.group.WORLD, "heartbeat", limit)):
            yield Ranks(distributed.get_rank(), distributed.get_world_size(), host_group=host_group)


def backend_for(device: torch.device) -> str:
    """Return the backend of torch.distributed that suits a device."""
    if device.type == "cuda" and distributed.is_nccl_available():
        return "cpu:gloo,cuda:nccl"
    return "gloo"  # it takes a GPU's tensors too, as it must on Windows


def _init_process_group(backend: str) -> None:
    store, rank, count = next(rendezvous("env://", timeout=_TIMEOUT))
    store = distributed.PrefixStore(name_this_attempt(store, rank, count), store)  # type: ignore[attr-defined]
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=_TIMEOUT)
    atexit.register(_destroy_process_group)


def name_this_attempt(store: distributed.Store, rank: int, count: int) -> str:  # type: ignore[name-defined]
    """Return a new name, the same on every rank, for their keys in torchrun's store.

    The store outlives a restart, so under the same keys the new processes would find the addresses of the dead.
    torchrun's count of restarts is no such name, as it differs from node to node.
    """
    own_token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"toughen/token/{rank}", own_token)
        name: str = store.get(f"toughen/name/{own_token}").decode()
        store.set(f"{name}/joined/{rank}", "")
        return name
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    for other in range(1, count):
        while not store.check([f"{own_token}/joined/{other}"]):
            if time.monotonic() > deadline:
                raise ToughenError(
                    f"Process {other} of this job has not started; look for its error on its machine."
                )
            token = store.get(f"toughen/token/{other}").decode()  # at first, perhaps a dead process's
            store.set(f"toughen/name/{token}", own_token)
            time.sleep(0.01)
    return own_token


@cache
def _gloo_group(world: distributed.ProcessGroup, purpose: str, timeout: timedelta) -> distributed.ProcessGroup:
    """Return a group of all the ranks of `world`. It is made once for each purpose."""
    group = distributed.new_group(timeout=timeout, backend="gloo", group_desc=purpose)
    assert isinstance(group, distributed.ProcessGroup)
    return group


def _destroy_process_group() -> None:
    _gloo_group.cache_clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
