"""The backend for long jobs: it compiles the usual batch, and leaves all else to an eager backend."""

import logging
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from toughen.engine.backends.agreement import Forward, Tolerance
from toughen.engine.backends.base import Backend
from toughen.engine.backends.compiled.compiled_pass import CompiledPass
from toughen.engine.backends.compiled.ops import TracedOps
from toughen.engine.backends.cuda.cuda_graphs import GraphCache
from toughen.engine.backends.eager import EagerBackend
from toughen.engine.backends.select import BackendConfig, compiled_config
from toughen.models import Output
from toughen.utils.errors import brief
from toughen.utils.modules import buffers_kept, own_autograd
from toughen.utils.mps import is_out_of_memory
from toughen.utils.random import all_seeded

log = logging.getLogger("toughen")

_MOST_RETRACES = 3  # a module that changes more often would spend its time compiling


class CompiledBackend(Backend):
    """Traces, compiles and checks each kind of pass at its first use. If that fails, it runs eagerly.

    Args:
        eager: The checked backend that serves other batch sizes, and whatever cannot be compiled.
        batch_size: Batches of this many images, or of a multiple, are compiled.
        int8: Whether products may be taken in 8 bits. The weights then cannot get gradients.
    """

    config: BackendConfig

    def __init__(self, eager: EagerBackend, batch_size: int, int8: bool) -> None:
        super().__init__(eager.module, eager.reader)
        self.config = compiled_config(eager.config, int8)
        self.compiled_batch_size = batch_size
        self._eager = eager
        self._is_frozen = not any(weight.requires_grad for weight in self.module.parameters())
        self._passes: dict[Hashable, CompiledPass] = {}
        self._up_to_date: set[Hashable] = set()
        self._checked: set[tuple[Hashable, bool, bool]] = set()
        self._failed: set[Hashable] = set()
        self._retraces = 0
        self._graphs = GraphCache(self.module)

    def __str__(self) -> str:
        if self.compiled_batch_size is None:
            return str(self._eager)
        return str(replace(self.config, graphed=self.config.graphed and self._graphs.can_record))

    @property
    def has_compiled(self) -> bool:
        """Whether any compiled pass is in use."""
        return any(key not in self._failed for key, _, _ in self._checked)

    def prepare(self, x: Tensor, variant: Hashable = None) -> None:
        self._checked_pass(x, variant)

    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        compiled = self._checked_pass(x, variant)
        if compiled is None:
            return self._eager(x, slot, variant)
        if self.config.graphed:
            return self._graphs(compiled, x, slot, variant, self._eager.check_replay)
        return compiled(x)

    def invalidate_weights(self) -> None:
        self._eager.invalidate_weights()
        self._graphs.expect_changes()
        self._up_to_date.clear()
        for compiled in self._passes.values():
            compiled.refresh()

    def _checked_pass(self, x: Tensor, variant: Hashable) -> Forward | None:
        """Return the compiled form of this kind of pass, or None if it must run eagerly."""
        if self.compiled_batch_size is None or len(x) % self.compiled_batch_size != 0:
            return None
        # A frozen module's forward pass also serves the calls that want no gradient, which spares a compilation.
        input_gradient = x.requires_grad or self._is_frozen
        key = (x.shape, input_gradient, variant)
        if key in self._failed:
            return None
        try:
            self._drop_if_outdated(key)
            if key not in self._passes:
                self._passes[key] = self._compile(x, input_gradient)
                self._up_to_date.add(key)
            if (key, x.requires_grad, torch.is_grad_enabled()) not in self._checked:
                self._eager.check(self._passes[key], x, Tolerance.of(self.config.least_precise_dtype))
                self._checked.add((key, x.requires_grad, torch.is_grad_enabled()))
        except Exception as error:  # there may be no compiler, or the pass may branch on a tensor's value
            if is_out_of_memory(error):
                raise
            self._give_up(key, error)
            return None
        return self._passes[key]

    def _compile(self, x: Tensor, input_gradient: bool) -> CompiledPass:
        config = self.config
        ops = TracedOps(config.dtype, config.winograd, self._eager.head_weight, config.int8)
        with torch.no_grad(), all_seeded(x.device, "trace"), buffers_kept(self.module):
            self._eager.run_eagerly(x)  # a module may cache tensors at a shape's first pass, and those must be real
        self._eager.invalidate_weights()  # its prepared weights would only take memory
        with own_autograd():
            return CompiledPass(
                partial(self._eager.run, ops),
                self.module,
                x.detach().clone().requires_grad_(input_gradient),
                # Prepared weights move, and a CUDA graph would not follow.
                prepare_weights=self._is_frozen and not config.graphed,
            )

    def _drop_if_outdated(self, key: Hashable) -> None:
        """Forget the compiled passes if the module has changed since they were traced."""
        if key not in self._passes or key in self._up_to_date:
            return
        self._up_to_date.add(key)
        if not self._passes[key].module_state.has_changed():
            return
        self._forget_passes()
        self._retraces += 1
        if self._retraces > _MOST_RETRACES:
            raise RuntimeError("its layers or attributes keep changing")

    def _give_up(self, key: Hashable, error: Exception) -> None:
        """Run this kind of pass eagerly from now on, and all others too unless one is compiled already."""
        self._failed.add(key)
        if self.has_compiled:  # gradient accumulation may have yet to repeat that one, in the very same form
            log.warning("Some passes of this model run without torch.compile (%s).", brief(error))
            return
        self._forget_passes()
        self.compiled_batch_size = None
        self.config = self._eager.config
        log.warning("This model runs without torch.compile (%s).", brief(error))

    def _forget_passes(self) -> None:
        self._passes.clear()
        self._checked.clear()
        self._graphs.drop_graphs()
