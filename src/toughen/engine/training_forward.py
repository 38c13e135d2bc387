"""The forward pass of the weight update: the engine's tuning, over float32 master weights."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from toughen.engine.backends.base import Path
from toughen.engine.backends.verify import checked_path, report_fallback
from toughen.engine.engine import Engine
from toughen.engine.microbatch import pieces
from toughen.models import Output, explain_shape_errors
from toughen.utils.modules import buffers_kept, untracked
from toughen.utils.random import seeded


def _in_train_mode(plain: Path, x: Tensor) -> Output:
    with explain_shape_errors(x, training=True):
        return plain(x)


class TrainingForward:
    """Runs the engine's module, which must be in train mode. With `layer` it also returns features,
    and `features` holds an example of them.
    """

    def __init__(self, engine: Engine, layer: str | None, any_derivative: bool = False) -> None:
        """With `any_derivative`, a pass can be differentiated several times, and to any order."""
        self.module, reader, tuning = engine.module, engine.reader, engine.checked_tuning()
        with untracked(self.module), seeded(engine.device, "probe"), torch.no_grad():
            reader = reader.tapping(layer, self.module, engine.probe.clone()) if layer else reader
            self.features = _in_train_mode(Path(self.module, reader), engine.probe).features
        if tuning and tuning.dtype != torch.float32:
            # Winograd's error in bfloat16 does not weaken an attack, but it should not reach the weights.
            tuning = replace(tuning, winograd=False)
        if tuning and any_derivative:
            tuning = replace(tuning, fused=False, graphed=False)
        self._engine, self._passes = engine, 0
        self._path = checked_path(self.module, reader, tuning, engine.probe, fold=False)
        if engine.split > 1:
            self._path.stop_recording()

    def describe(self) -> str:
        return str(self._path)

    def begin(self) -> None:
        """Call when all earlier passes are done with: it lets CUDA graphs reuse their memory."""
        self._passes = 0

    def __call__(self, x: Tensor, track_statistics: bool = True) -> Output:
        if self._engine.split == 1:
            return self._whole(x, track_statistics)
        # Only one piece's activations are held at a time: each is computed again for its gradient.
        run = partial(self._whole, track_statistics=track_statistics)
        again = lambda: (nullcontext(), buffers_kept(self.module))  # noqa: E731
        outputs = [
            checkpoint(run, it, use_reentrant=False, context_fn=again, early_stop=False)
            for it in pieces(x, self._engine.split)
        ]
        logits, features = zip(*outputs, strict=True)
        return Output(torch.cat(logits), None if features[0] is None else torch.cat(features))

    def split_further(self) -> None:
        self._engine.split_further()
        self._path.stop_recording()

    def _whole(self, x: Tensor, track_statistics: bool) -> Output:
        self._passes += 1
        with nullcontext() if track_statistics else untracked(self.module, switch=False):
            try:
                return self._path(x, self._passes, track_statistics)
            except Exception as error:  # as in the engine: the plain module may still work
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                plain = Path(self.module, self._path.reader)
                output, self._path = _in_train_mode(plain, x), plain
                report_fallback(error, plain)
                return output
