"""DistributedDataParallel (DDP) around the loss of one optimiser."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from torch import Tensor, distributed, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from toughen.utils.errors import ToughenError


class _Loss(nn.Module):
    """One module whose forward pass is the whole loss, however many networks and passes that takes."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


class _Buckets:
    """The all-reduces of one backward pass, by the index of DDP's bucket.

    Attributes:
        share: The fraction of the batch that this rank holds.
        sent: A pass that is done again, after running out of memory, must not send these a second time.
        are_all_sent: Whether the other ranks have all that they wait for.
    """

    def __init__(self) -> None:
        self.share = 1.0
        self.sent: dict[int, Future[Tensor]] = {}
        self.are_all_sent = False

    def average(self, bucket: distributed.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
        """DDP's communication hook. Its own would weigh the ranks equally, though their shares may differ."""
        if bucket.index() not in self.sent:
            work = distributed.all_reduce(bucket.buffer().mul_(self.share), async_op=True)
            self.sent[bucket.index()] = work.get_future().then(lambda done: done.value()[0])
        self.are_all_sent = bucket.is_last()
        return self.sent[bucket.index()]


@contextmanager
def _ignoring_strides() -> Iterator[None]:
    """Hide DDP's warning about a 1x1 convolution in channels-last, whose strides differ in name only."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        yield


class DataParallelLoss:
    """Averages the gradients of `parameters` over the ranks, while the backward pass is still running."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = parameters
        # No loss uses this weight. Without one, every rank would print DDP's advice to stop looking for such.
        self._spare = nn.Parameter(parameters[0].new_zeros(()))
        self._buckets = _Buckets()
        self._wrapped: DistributedDataParallel | None = None
        self._is_first_pass = True

    @property
    def has_exchanged(self) -> bool:
        """Whether the latest `backward` got so far that the other ranks go on, even if it then failed."""
        return self._buckets.are_all_sent

    def probe(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Return `compute_loss()`, whose gradients stay on this rank."""
        wrapped = self._wrap()
        with wrapped.no_sync():
            loss: Tensor = wrapped(compute_loss)
        return loss

    def backward(self, compute_loss: Callable[[], Tensor], share: float) -> Tensor:
        """Return `compute_loss()`, and leave the whole batch's mean gradient on each parameter.

        Args:
            compute_loss: Returns the mean over this rank's images.
            share: The fraction of the batch that they are.
        """
        self._buckets.share = share
        self._buckets.are_all_sent = False
        try:
            wrapped = self._wrap()
            with wrapped.no_sync():
                self._spare.backward()  # a weight with no gradient at all would make the host wait for the GPU
            loss: Tensor = wrapped(compute_loss)
            with _ignoring_strides() if self._is_first_pass else nullcontext():  # it warns only once
                loss.backward()
        except RuntimeError as error:
            self._wrapped = None  # it would wait for the rest of this pass for ever
            if "mark a variable ready only once" in str(error):
                raise ToughenError(
                    "Several processes cannot train a model with reentrant gradient checkpointing; "
                    "call torch.utils.checkpoint with use_reentrant=False."
                ) from error
            raise
        self._buckets.sent.clear()
        self._is_first_pass = False
        return loss

    def _wrap(self) -> DistributedDataParallel:
        # DDP ties each weight's gradient for good to the CUDA stream on which it is built. Built in the first
        # update, it gets the stream that CUDA graphs are recorded on; the default stream would spoil a recording.
        if self._wrapped is None:
            self._wrapped = DistributedDataParallel(
                _Loss([self._spare, *self.parameters]),
                init_sync=False,  # the weights are equal already, and one rank may have to build it again alone
                # For stochastic depth. It also keeps the buckets, and so the rounding, the same after resuming.
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                batched_grad_copy=True,
            )
            self._wrapped.register_comm_hook(self._buckets, _Buckets.average)
        return self._wrapped
