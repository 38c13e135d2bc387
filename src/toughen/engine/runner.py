"""Runs a frozen module on batches of any size: it chooses the backend, and cuts and pads the batch to suit it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from toughen.engine.backends.base import Backend, PlainBackend
from toughen.engine.backends.compiled.backend import CompiledBackend
from toughen.engine.backends.cuda.cuda_graphs import release_graphs
from toughen.engine.backends.eager import EagerBackend
from toughen.engine.backends.select import BackendConfig, EngineSettings, eager_config
from toughen.engine.backends.verify import report_fallback, verified_backend
from toughen.engine.bpda import BPDABackend
from toughen.engine.compile_cost import eager_pass_seconds, repays_compiling
from toughen.engine.microbatch import (
    PassSize,
    chunk_size,
    compiled_chunk_size,
    micro_batch_count,
    micro_batches,
    padded_size,
)
from toughen.engine.options import Options
from toughen.engine.probe import keep_older_tf32_switch_readable, make_probe, runs_on_one_image, weight_dtype
from toughen.models import OutputReader, explain_shape_errors
from toughen.utils.errors import DeviceFullError, brief
from toughen.utils.modules import frozen, frozen_norms, full_precision, untracked
from toughen.utils.mps import is_out_of_memory
from toughen.utils.random import all_seeded

type ChunkFunction = Callable[..., tuple[Tensor, ...]]
"""Maps a backend, and one chunk of each input, to tensors that have a row for each image."""


@dataclass
class Passes:
    """The number of images that have gone forward and backward through the model."""

    forward: int = 0
    backward: int = 0
    listener: Callable[[int], None] | None = field(default=None, compare=False)

    @contextmanager
    def heard_by(self, listener: Callable[[int], None]) -> Iterator[None]:
        """Have `listener` called with the passes of each chunk, as a large batch takes long."""
        earlier = self.listener
        self.listener = listener
        try:
            yield
        finally:
            self.listener = earlier


class Runner:
    """Inspects a module once, and then runs it for an engine and for all that `Engine.using` makes from that.

    `Engine` describes its arguments and attributes.
    """

    def __init__(
        self,
        module: nn.Module,
        images: Tensor,
        settings: EngineSettings,
        expected_classes: int | None,
    ) -> None:
        self.module = module
        self.device = images.device
        self.dtype = weight_dtype(module, default=images.dtype)
        self.tuning: BackendConfig | None = None
        if settings.fast and self.dtype == torch.float32:
            self.tuning = eager_config(settings, self.device)
        self.allows_int8 = settings.precision == "auto" and self.device.type == "cpu"
        self._compile = settings.compile
        self.passes = Passes()
        self.probe = make_probe(images).to(self.dtype)
        self._usual_batch = len(images)
        self._frozen_norms = frozen_norms(module)
        self._backends: dict[Options, Backend] = {}
        self._is_pinned = False

        with frozen(module), all_seeded(self.device, "probe"):
            keep_older_tf32_switch_readable(module, self.probe)
        with frozen(module), all_seeded(self.device, "probe"), full_precision(self.device):
            self.reader = OutputReader.of(module, self.probe.clone(), expected_classes)
            self._pass_size = PassSize.measure(module, self.probe[:2].clone(), self.tuning)
            self.least_batch = 1 if runs_on_one_image(module, self.probe) else 2
        self.chunk = chunk_size(module, self._pass_size, self.device, self.tuning)
        self.split = settings.split or micro_batch_count(self._pass_size, self.device, len(images))

    @property
    def pass_seconds(self) -> float:
        """About how long one image takes to go forward or backward, without compiling. It is not measured."""
        return eager_pass_seconds(self._pass_size, min(self.chunk, self._usual_batch), self.device)

    @property
    def micro_batch_size(self) -> int:
        """The number of images that usually run at a time in train mode."""
        return math.ceil(self._usual_batch / self.split)

    def split_further(self) -> None:
        """Double the number of micro-batches."""
        self.split *= 2
        for options, backend in self._backends.items():
            if options.batch_statistics:
                backend.follow_batch_size(self.micro_batch_size)

    def should_compile(self, passes: float) -> bool:
        """Return whether to compile for a job of so many passes of one image, forward and backward together."""
        if self._compile != "auto":
            return self._compile
        return self.device.type != "mps" and repays_compiling(passes * self.pass_seconds, self._pass_size)

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Hold the module frozen, and have the backends read its weights afresh afterwards."""
        if self._is_pinned:
            yield
            return
        if any(options.batch_statistics for options in self._backends):  # a user's loop may freeze layers later
            self._frozen_norms = frozen_norms(self.module)
        self._is_pinned = True
        try:
            with frozen(self.module):
                yield
        finally:
            self._is_pinned = False
            for backend in self._backends.values():
                backend.invalidate_weights()

    def backend(self, options: Options) -> Backend:
        """Return the backend for these options. It is built and checked on first use."""
        options = self._key(options)
        if options not in self._backends:
            with all_seeded(self.device, "check"):
                self._backends[options] = self._build_backend(options)
        return self._backends[options]

    def fastest_used_backend(self, options: Options) -> Backend:
        """Return the compiled backend that has served these options, in either mode, or else the eager one."""
        for batch_statistics in (True, False):
            key = self._key(replace(options, compiled=True, batch_statistics=batch_statistics))
            backend = self._backends.get(key)
            if isinstance(backend, CompiledBackend) and backend.has_compiled:
                return backend
        return self.backend(replace(options, compiled=False))

    def scores(self, x: Tensor) -> Tensor:
        """Return what the module itself answers, in eval mode and at full precision."""

        def run_module() -> Tensor:
            outputs = []
            for images in x.split(self.chunk):
                padded = self._pad(images.to(self.dtype, copy=True))
                outputs.append(self.reader.verdict(self.module, padded)[: len(images)])
                self._tell_listener(len(images))
            return torch.cat(outputs)

        with self.pinned(), torch.no_grad(), full_precision(self.device):
            return self._retry_if_out_of_memory(run_module)

    def forward(self, backend: Backend, options: Options, x: Tensor) -> Tensor:
        """Return the logits of one chunk, or its features if the options name a layer."""
        self._tell_listener(2 * len(x) if x.requires_grad else len(x))
        x = x.to(self.dtype)
        padded = x if options.batch_statistics else self._pad(x, backend.compiled_batch_size)
        output = backend(padded)
        result = output.logits if output.features is None else output.features.to(x.dtype)
        if options.logit_range and output.features is None:
            result = result.clamp(*options.logit_range)
        return result if len(result) == len(x) else result[: len(x)]

    def run(self, function: ChunkFunction, options: Options, *inputs: Tensor) -> list[Tensor]:
        """Apply `function` to the chunks of `inputs` once for each draw, and return the means of its results."""
        draw = partial(self._run_in_chunks, function, options, *inputs)
        if not options.batch_statistics:  # else the update needs the same micro-batches, so the trainer retries
            draw = partial(self._retry_if_out_of_memory, draw)
        with self.pinned():
            totals = draw()
            for _ in range(options.draws - 1):
                totals = [total + result for total, result in zip(totals, draw(), strict=True)]
        if options.draws == 1:
            return totals
        return [total / options.draws for total in totals]

    def _key(self, options: Options) -> Options:
        """Return the options in a form that is the same for all that one backend serves."""
        options = options.of_backend()
        if self.tuning is not None and self.tuning.dtype == torch.float32:
            return replace(options, float32=False)
        return options

    def _chunk_for(self, options: Options) -> int:
        return compiled_chunk_size(self.chunk, self._usual_batch) if options.compiled else self.chunk

    def _build_backend(self, options: Options) -> Backend:
        if options.compiled:
            eager = self.backend(replace(options, compiled=False))
            if not isinstance(eager, EagerBackend):
                return eager
            batch_size = self.micro_batch_size if options.batch_statistics else self._chunk_for(options)
            return CompiledBackend(eager, batch_size, options.int8)
        reader = self.reader.unsaturated() if options.unsaturated else self.reader
        if options.layer:
            reader = reader.with_features(options.layer, self.module, self.probe.clone())
        if options.bypass:
            return BPDABackend(self.module, reader, options.bypass)
        config = None if options.plain else self.tuning
        if config and options.float32:
            config = replace(config, dtype=torch.float32)
        return verified_backend(self.module, reader, config, self.probe, training=options.batch_statistics)

    def _run_in_chunks(self, function: ChunkFunction, options: Options, *inputs: Tensor) -> list[Tensor]:
        """Apply `function` to each chunk of `inputs`, and join its results."""
        chunks = list(zip(*(self._cut(batch, options) for batch in inputs), strict=True))

        def run(backend: Backend) -> list[tuple[Tensor, ...]]:
            with nullcontext() if backend.low_precision else full_precision(self.device):
                return [function(backend, *chunk) for chunk in chunks]

        with self._train_mode(chunks[0][0]) if options.batch_statistics else nullcontext():
            backend = self.backend(options)
            try:
                results = run(backend)
            except Exception as error:  # such as on a branch that the probe did not take
                if backend.config is None or is_out_of_memory(error):
                    raise
                plain = PlainBackend(self.module, backend.reader)
                results = run(plain)
                self._backends[self._key(options)] = plain
                report_fallback(brief(error), plain)
        if len(results) == 1:
            return list(results[0])
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    @contextmanager
    def _train_mode(self, x: Tensor) -> Iterator[None]:
        """Run the module on batch statistics, and name the cause if a batch like `x` does not suit it."""
        with explain_shape_errors(x, training=True), untracked(self.module, spared=self._frozen_norms):
            yield

    def _cut(self, batch: Tensor, options: Options) -> tuple[Tensor, ...]:
        if options.batch_statistics:
            return micro_batches(batch, self.split)
        return torch.split(batch, self._chunk_for(options))

    def _pad(self, x: Tensor, compiled_size: int | None = None) -> Tensor:
        """Pad `x` to one of a few batch sizes, because each new size costs kernels, plans or graphs."""
        size = len(x)
        if self.tuning is not None:
            size = padded_size(len(x), self.chunk, self._usual_batch, x.device, compiled_size)
        missing = max(size, self.least_batch) - len(x)
        if missing == 0:
            return x
        return torch.cat([x, x[:1].detach().expand(missing, -1, -1, -1)])

    def _tell_listener(self, passes: int) -> None:
        if self.passes.listener is not None:
            self.passes.listener(passes)

    def _retry_if_out_of_memory[T](self, work: Callable[[], T]) -> T:
        """Return `work()`, with no CUDA graphs and then ever smaller chunks if the device runs out of memory."""
        first_chunk = self.chunk
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            if release_graphs():
                continue
            if self.chunk == 1:
                self.chunk = first_chunk  # the caller may hold the memory, and try again with less
                raise DeviceFullError
            self.chunk //= 2
