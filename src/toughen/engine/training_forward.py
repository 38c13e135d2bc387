"""The forward pass of the weight update: the engine's optimisations, over float32 master weights."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from toughen.engine.backends.base import PlainBackend
from toughen.engine.backends.compiled.backend import CompiledBackend
from toughen.engine.backends.eager import EagerBackend
from toughen.engine.backends.verify import report_fallback, verified_backend
from toughen.engine.engine import Engine
from toughen.engine.microbatch import micro_batches
from toughen.models import Output, explain_shape_errors
from toughen.utils.errors import brief
from toughen.utils.modules import buffers_kept, untracked
from toughen.utils.mps import is_out_of_memory
from toughen.utils.random import seeded


class TrainingForward:
    """Runs an engine's module so that its weights get gradients. The module must be in train mode.

    Args:
        engine: The engine whose module, optimisations and micro-batches are used.
        layer: A submodule whose output is returned with the logits, `LAST_FEATURES`, or None for no features.
        any_derivative: Whether a pass may be differentiated several times, and to any order.

    Attributes:
        features: An example of the features of `layer`, or None.
    """

    def __init__(self, engine: Engine, layer: str | None, any_derivative: bool = False) -> None:
        self.module = engine.module
        self._engine = engine
        self._passes = 0

        config = engine.checked_tuning()
        if config and config.dtype != torch.float32:
            # Winograd's error in bfloat16 does not weaken an attack, but it should not reach the weights.
            config = replace(config, winograd=False)
        if config and config.dtype == torch.float16:
            # The weights' gradients would need dynamic loss scaling, which skips updates.
            config = replace(config, dtype=torch.float32)
        if config and engine.split > 1:
            config = replace(config, graphed=False)
        if config and any_derivative:
            config = replace(config, graphed=False)

        reader = engine.reader
        with untracked(self.module), buffers_kept(self.module), seeded(engine.device, "probe"), torch.no_grad():
            if layer:
                reader = reader.with_features(layer, self.module, engine.probe.clone())
            with explain_shape_errors(engine.probe, training=True):
                self.features = PlainBackend(self.module, reader)(engine.probe).features

        self._backend = verified_backend(self.module, reader, config, engine.probe, training=True)
        if engine.is_compiled and not any_derivative and isinstance(self._backend, EagerBackend):
            self._backend = CompiledBackend(self._backend, engine.micro_batch_size, int8=False)

    def describe(self) -> str:
        """Return the backend in words, such as "bfloat16, channels-last"."""
        return str(self._backend)

    def begin(self) -> None:
        """Declare that all earlier passes are done with, so that CUDA graphs can reuse their memory."""
        self._passes = 0
        self._backend.invalidate_weights()

    def __call__(self, x: Tensor, track_statistics: bool = True) -> Output:
        """Return the logits of `x`, and its features if a layer was named.

        Args:
            x: Images in [0, 1], of shape (n, channels, height, width).
            track_statistics: Whether this pass updates BatchNorm's running statistics.
        """
        if self._engine.split == 1:
            return self._forward(x, track_statistics)
        parts = micro_batches(x, self._engine.split)
        with self._statistics(track_statistics):
            for images in parts:  # a checkpoint would take the passes of a trace or a check for its own
                self._backend.prepare(images, variant=track_statistics)
        # Gradient checkpointing holds the activations of only one micro-batch at a time.
        forward = partial(self._forward, track_statistics=track_statistics)
        outputs = [
            checkpoint(forward, images, use_reentrant=False, context_fn=self._checkpoint_contexts, early_stop=False)
            for images in parts
        ]
        logits, features = zip(*outputs, strict=True)
        if features[0] is None:
            return Output(torch.cat(logits), None)
        return Output(torch.cat(logits), torch.cat(features))

    def split_further(self) -> None:
        """Double the number of micro-batches, after the device has run out of memory even without CUDA graphs."""
        self._engine.split_further()
        self._backend.follow_batch_size(self._engine.micro_batch_size)

    def _statistics(self, track: bool) -> AbstractContextManager[None]:
        return nullcontext() if track else untracked(self.module, switch=False)

    def _checkpoint_contexts(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """Return the contexts of a pass and of its recomputation, which must not update the statistics again."""
        return nullcontext(), buffers_kept(self.module)

    def _forward(self, x: Tensor, track_statistics: bool) -> Output:
        self._passes += 1
        with self._statistics(track_statistics):
            try:
                return self._backend(x, slot=self._passes, variant=track_statistics)
            except Exception as error:  # the plain module may still work
                if is_out_of_memory(error):
                    raise
                plain = PlainBackend(self.module, self._backend.reader)
                with explain_shape_errors(x, training=True):
                    output = plain(x)
                self._backend = plain
                report_fallback(brief(error), plain)
                return output
