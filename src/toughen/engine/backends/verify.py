"""No fast path is trusted until it has agreed with the plain module."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor, nn

from toughen.engine.backends.base import Path, TunedPath
from toughen.engine.backends.select import Tuning
from toughen.models import OutputReader
from toughen.utils.errors import brief
from toughen.utils.modules import copy_module, frozen, full_precision, own_autograd, untracked
from toughen.utils.random import generator, seeded

log = logging.getLogger("toughen")

# Relative errors of (logits, input gradient). Rounding flips ReLUs, so gradients differ far more than
# logits do; a wrong fold or layout makes either error about 1.
_TOLERANCES = {torch.float32: (0.01, 0.1), torch.bfloat16: (0.15, 0.6)}


def randomized_copy(module: nn.Module, device: torch.device) -> nn.Module:
    """A fresh network with a zero head or identity statistics agrees with anything; this one does not."""
    twin, source = copy_module(module), generator(device, "check")
    with torch.no_grad():
        statistics = [item for item in twin.named_buffers() if "running_" in item[0]]
        for name, tensor in [*twin.named_parameters(), *statistics]:
            if tensor.dim() > 1 and len(tensor) > 1:
                bound = (4 / tensor[0].numel()) ** 0.5
                tensor.uniform_(-bound, bound, generator=source)
            elif name.endswith(("weight", "running_var")):
                tensor.uniform_(0.6, 1.4, generator=source)
            elif name.endswith(("bias", "running_mean")):
                tensor.uniform_(-0.2, 0.2, generator=source)
    return twin


def _respond(path: Path, probe: Tensor) -> tuple[Tensor, Tensor]:
    with seeded(probe.device, "check"), own_autograd():
        x = probe.clone().requires_grad_()
        logits = path(x).logits
        if not logits.requires_grad:
            return logits, torch.zeros_like(x)
        weights = torch.empty_like(logits).normal_(generator=generator(x.device, "check"))
        return logits.detach(), torch.autograd.grad(logits, x, weights, materialize_grads=True)[0]


def _require_agreement(path: Path, probe: Tensor, dtype: torch.dtype) -> None:
    expected = _respond(Path(path.module, path.reader), probe)
    answers = zip(("logits", "gradients"), _respond(path, probe), expected, _TOLERANCES[dtype], strict=True)
    for name, fast, plain, tolerance in answers:
        if not (fast - plain).norm() <= tolerance * plain.norm():
            raise RuntimeError(f"its {name} differ from the plain module's")


def checked_path(module: nn.Module, reader: OutputReader, tuning: Tuning | None, probe: Tensor, fold: bool) -> Path:
    """The fastest path that agrees with the plain module: frozen with `fold`, else in train mode."""
    mode: Callable[[nn.Module], AbstractContextManager[None]] = frozen if fold else untracked
    chosen, failure = Path(module, reader), None
    for candidate in tuning.and_safer() if tuning else ():
        try:
            # The check runs the operations that are then compiled, without paying for a compilation.
            eager = replace(candidate, compiled=False)
            # Batch statistics of a few images magnify rounding until it hides any fault, so train mode is
            # checked in float32. Whether low precision suits the module shows in eval mode.
            exact = eager if fold else replace(eager, dtype=torch.float32)
            for subject in (randomized_copy(module, probe.device), module):
                with mode(subject), seeded(probe.device, "check"), full_precision(probe.device):
                    path = TunedPath(subject, reader, exact, probe, fold and not candidate.compiled)
                    _require_agreement(path, probe, exact.dtype)
        except Exception as error:  # whatever a user's module raises on the fast path, the plain one may work
            failure = failure or error
            continue
        path.retune(candidate)
        chosen = path
        break
    if failure:
        report_fallback(failure, chosen)
    return chosen


def report_fallback(error: Exception, path: Path) -> None:
    log.warning("The fastest path does not suit this model (%s), so it runs as: %s.", brief(error), path)
