"""One kind of pass, on one shape of batch, as compiled code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from toughen.engine.backends.agreement import Forward, weights_to_differentiate
from toughen.engine.backends.compiled.stages import split_into_stages
from toughen.engine.backends.compiled.tracing import trace_pass
from toughen.engine.backends.module_state import ModuleState, attributes_kept, unchanged_python_state
from toughen.models import Output
from toughen.utils.modules import buffers_kept, has_forward_hooks
from toughen.utils.random import all_seeded

_INDUCTOR_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # dropout draws from torch's generator, as in an eager pass
    "deterministic": True,  # the order of a sum does not depend on timing
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
    "cpp.vec_exp_u20": True,  # an inlined exponential, good to two units in the last place
    "size_asserts": False,  # they cost time in every call, and each pass is checked as a whole
    "cpp.simd_horizontal_reduction": True,
}


class CompiledPass:
    """Computes what `forward` does on batches like `x`, and can be differentiated once.

    Args:
        forward: The pass. It runs only once, to be traced.
        module: The module that the pass runs. Its tensors are read anew after each `refresh`.
        x: A batch like those to come.
        prepare_weights: Whether to do the work that depends only on the weights once after each `refresh`.
    """

    def __init__(self, forward: Forward, module: nn.Module, x: Tensor, prepare_weights: bool) -> None:
        self.weights = weights_to_differentiate(module)
        if has_forward_hooks(module):  # they may log or count, and would run only in the trace
            raise RuntimeError("its layers have forward hooks")
        self.module_state = ModuleState(module, x.device)
        with (
            all_seeded(x.device, "trace"),
            buffers_kept(module),
            attributes_kept(module),  # the tensors of a trace have no values, so none may stay on the module
            unchanged_python_state(module, x.device),
        ):
            traced = trace_pass(forward, x, self.weights)
            replaced = self.module_state.ignore_results()
        if not set(map(id, replaced)).isdisjoint(map(id, traced.state)):  # such as a running mean
            raise RuntimeError("a pass replaces a tensor that the next one reads")
        stages = split_into_stages(traced, prepare_weights)

        self.outputs = traced.outputs
        self.run_forward = _compile(stages.forward)
        self.run_backward = _compile(stages.backward)
        self._prepare = stages.prepare
        self._state = traced.state
        self._constants: list[Tensor] | None = None

    def refresh(self) -> None:
        """Forget what was computed from the weights, which may have changed."""
        self._constants = None

    def constants(self) -> list[Tensor]:
        """Return the module's tensors, in the form in which the compiled code takes them."""
        if self._constants is None:
            with torch.autocast("cpu", enabled=False):
                # Through `data`, as an eager pass that awaits its gradient may hold the running statistics.
                self._constants = self._prepare(*(tensor.data for tensor in self._state))
        return self._constants

    def __call__(self, x: Tensor) -> Output:
        logits, *features = _CompiledFunction.apply(self, x.contiguous(), *self.weights)
        return Output(logits, features[0] if features else None)


def _compile(graph: fx.GraphModule) -> Callable[..., list[Tensor]]:
    """Return `graph` as compiled code. It is compiled at its first call, and kept on disk for later commands."""
    compiled = torch.compile(graph.forward, fullgraph=True, dynamic=False, options=_INDUCTOR_OPTIONS)

    def run(*inputs: Tensor) -> list[Tensor]:
        # Around this, the user's own compilations are switched off. The graph holds its own casts.
        with torch.compiler.set_stance("default"), torch.autocast(inputs[-1].device.type, enabled=False):
            results: list[Tensor] = compiled(*inputs)
        return results

    return run


class _CompiledFunction(torch.autograd.Function):
    """Makes a compiled pass a step of autograd."""

    @staticmethod
    def forward(ctx: Any, compiled: CompiledPass, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.compiled = compiled
        ctx.constants = compiled.constants()
        results = compiled.run_forward(*ctx.constants, x.detach())
        ctx.save_for_backward(*results[compiled.outputs :])
        outputs = results[: compiled.outputs]
        ctx.strides = [output.stride() for output in outputs]
        return tuple(output.clone() for output in outputs)  # the backward pass may read the originals

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a compiled pass has no second derivative; set engine.compile=false")
        in_traced_layout = [
            gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
            for gradient, strides in zip(grad_outputs, ctx.strides, strict=True)
        ]
        return None, *ctx.compiled.run_backward(*ctx.constants, *ctx.saved_tensors, *in_traced_layout)
