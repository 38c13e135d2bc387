"""Whether a model may go to Apple's GPU, which lacks some operations and has had wrong kernels for others."""

import logging
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from toughen.engine.backends.agreement import Answer, Tolerance, answer_of, differ, require_same_answer
from toughen.engine.backends.base import PlainBackend
from toughen.engine.probe import weight_dtype
from toughen.models import Output, OutputReader
from toughen.utils.errors import ToughenError, brief
from toughen.utils.modules import buffers_kept, copy_module, frozen, own_autograd, untracked
from toughen.utils.random import all_seeded, generator

log = logging.getLogger("toughen")

_CPU = torch.device("cpu")
_IMAGES = 4


def device_for(
    module: nn.Module, shape: Sequence[int], device: torch.device, is_default: bool, to_train: bool = False
) -> torch.device:
    """Return `device`, unless that is Apple's GPU and the module does not answer there as it does on the CPU.

    Args:
        module: The classifier. If it is on a GPU already, that was its owner's choice, and it is not checked.
        shape: The (channels, height, width) of its images.
        device: Where it is meant to run.
        is_default: Whether toughen has chosen `device`. The CPU then takes its place, and otherwise this raises.
        to_train: Whether to check train mode and the weights' gradients too.
    """
    is_on_cpu = all(tensor.is_cpu for tensor in chain(module.parameters(), module.buffers()))
    if device.type != "mps" or not is_on_cpu:
        return device
    with own_autograd(), all_seeded(device, "placement"), buffers_kept(module):
        x = torch.rand(_IMAGES, *shape, generator=generator(_CPU, "placement"))
        x = x.to(weight_dtype(module, default=x.dtype))
        with frozen(module):
            reader = OutputReader.of(module, x.clone())  # a fault that shows on the CPU too is reported as it is
        try:
            copy = copy_module(module).to(device)
            with frozen(module), frozen(copy):
                _require_same_on_both(module, copy, reader, x, device)
            if to_train:
                with untracked(module), untracked(copy):
                    _require_same_on_both(module, copy, reader, x, device)
        except Exception as error:  # such as float64, a missing operation, or a call of NumPy
            if not is_default:
                raise ToughenError(
                    f"This model does not run on Apple's GPU ({brief(error)}); use the device cpu."
                ) from error
            log.warning("This model does not run on Apple's GPU (%s), so the CPU does the work.", brief(error))
            return _CPU
    return device


def _require_same_on_both(
    module: nn.Module, copy: nn.Module, reader: OutputReader, x: Tensor, device: torch.device
) -> None:
    """Raise unless `copy`, on `device`, answers as `module` does. A random model need only run there."""
    on_cpu = PlainBackend(module, reader)
    on_gpu = PlainBackend(copy, reader)

    def run_on_gpu(images: Tensor) -> Output:
        return Output(on_gpu(images.to(device)).logits.cpu(), None)

    x = x.clone().requires_grad_()
    actual = answer_of(run_on_gpu, copy, x)
    if not _is_random(on_cpu, x):
        actual = Answer(actual.logits, actual.input_gradient, [tensor.cpu() for tensor in actual.weight_gradients])
        require_same_answer(actual, answer_of(on_cpu, module, x), Tolerance.of(x.dtype))


@torch.no_grad()
def _is_random(backend: PlainBackend, x: Tensor) -> bool:
    """Return whether a pass draws or its logits change. Behind a head of zeros, only the gradients show dropout."""
    before = torch.get_rng_state()
    first = backend(x).logits
    return not torch.equal(torch.get_rng_state(), before) or differ([backend(x).logits], [first], tolerance=0)
