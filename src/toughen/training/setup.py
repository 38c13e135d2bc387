"""From a request to a finished run, which is trained, resumed or found in its folder."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch

from toughen.config import (
    Request,
)
from toughen.data import (
    BatchLoader,
)
from toughen.engine import resolve_device
from toughen.evaluation import bypass_warning, not_stored_warning
from toughen.models import (
    ModelInfo,
    load_weights,
    remember,
    write_names_to_config,
)
from toughen.runs import RunFolder, RunMetadata
from toughen.training.callbacks import Callback
from toughen.training.checkpointer import Checkpointer, StorageFailure
from toughen.training.history import History
from toughen.training.identity import RequestedRun
from toughen.training.preparation import Objects, PreparedRun, prepare_run, require_inputs, without_replaced_names
from toughen.training.run import Run
from toughen.training.summary import describe_place, describe_run
from toughen.training.tensorboard import TensorBoardLogger
from toughen.training.trainer import Trainer
from toughen.training.validation import split_off_validation
from toughen.utils.allocator import reusing_memory
from toughen.utils.distributed import Ranks, joining, own_device
from toughen.utils.errors import ToughenError
from toughen.utils.isolation import left_alone
from toughen.utils.modules import own_autograd, set_mode
from toughen.utils.progress import say

log = logging.getLogger("toughen")


def train(
    request: Request,
    objects: Objects | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    distributed: bool = True,
    started: float | None = None,
) -> Run:
    """Train the run that is requested, resume it in `out`, or return it if it is finished there.

    Args:
        request: The user's settings.
        objects: They take the place of the settings of the same name.
        out: The run's folder. Without one, nothing is stored.
        callbacks: They get the run's events, unless it is already finished.
        progress: Whether to print.
        distributed: Whether the processes of torchrun train one model together.
        started: When the command began, by `time.monotonic`.
    """
    started = time.monotonic() if started is None else started
    objects = objects or Objects()
    folder = None if out is None else RunFolder(out)
    request = without_replaced_names(request, objects)
    require_inputs(request, objects, folder)
    asked_device = request.config.device
    device = resolve_device(own_device(asked_device) if distributed else asked_device)

    with own_autograd(), reusing_memory(), joining(device, distributed) as ranks:
        progress = progress and ranks.leads
        prepared = prepare_run(request, objects, folder, device, ranks, started, progress)
        stored = ranks.on_leader(partial(_find_stored, prepared.requested, folder)) if folder else None
        failure = None
        if folder is not None and stored is not None and stored.finished:
            say(f"{folder.path} is already finished; nothing was changed.", progress)
            history = ranks.on_leader(partial(History.of_finished_run, folder))
        else:
            history, failure = _run_trainer(prepared, folder, stored, callbacks, ranks, started, progress)
        load_weights(prepared.module, history.best_weights, "The stored run")

    run = _finished_run(prepared, history, folder, failure)
    if ranks.leads:
        for warning in run.warnings:
            log.warning("Warning: %s", warning)
    return run


def _find_stored(requested: RequestedRun, folder: RunFolder) -> RunMetadata | None:
    stored = requested.find_in(folder)
    is_own_module = requested.identity.model is not None
    # Only layers that look fresh differ here, as they do in a script that sets no seed.
    if stored is not None and is_own_module and stored.start_fingerprint != requested.metadata.start_fingerprint:
        log.warning("%s began from other weights than this module's; the stored run is used.", folder.path)
    return stored


def _run_trainer(
    prepared: PreparedRun,
    folder: RunFolder | None,
    stored: RunMetadata | None,
    callbacks: Sequence[Callback],
    ranks: Ranks,
    started: float,
    progress: bool,
) -> tuple[History, StorageFailure | None]:
    device = prepared.device
    config = prepared.resolution.config
    machine = _describe_machine(device)
    threads = torch.get_num_threads()
    if stored is not None and (stored.machine, stored.ranks) == (machine, ranks.count):
        # Both change the rounding, and the micro-batches change BatchNorm's statistics too.
        threads = stored.threads or threads
        engine_settings = config.engine.model_copy(update={"split": config.engine.split or stored.split})
        config = config.model_copy(update={"engine": engine_settings})
    if config.tensorboard:
        callbacks = [TensorBoardLogger(), *callbacks]

    with _thread_count(threads), ExitStack() as stack:
        training_images, validation = split_off_validation(prepared.splits, config)
        loader = BatchLoader(training_images, device, prepared.splits.extra, config.extra.share, config.balance)
        validation = validation.to(device) if validation else None
        check = None if prepared.original is None else stack.enter_context(left_alone(prepared.original))
        info = _model_info(prepared)
        trainer = Trainer(
            prepared.module, prepared.method, loader, validation, config, ranks, started, check, callbacks, info
        )

        checkpointer = None
        if folder is not None:
            metadata = _metadata_of_command(prepared.requested.metadata, stored, trainer, machine)
            ranks.on_leader(lambda: stack.enter_context(_claimed(folder, prepared, metadata)))
            checkpointer = Checkpointer(folder, metadata, config.checkpoint.seconds, ranks)
        place = describe_place(device, ranks.count, trainer.engine.split)
        summary = describe_run(
            prepared.resolution, prepared.module, prepared.splits, training_images, len(validation or ()), place
        )
        say(summary, progress)
        if trainer.engine.bypass:
            say(bypass_warning(), progress)
        history = trainer.train(checkpointer, progress)
        return history, checkpointer.failure if checkpointer else None


def _describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"{torch.backends.mps.get_name()} GPU"
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {os.process_cpu_count()} cores"


@contextmanager
def _thread_count(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _metadata_of_command(
    initial: RunMetadata, stored: RunMetadata | None, trainer: Trainer, machine: str
) -> RunMetadata:
    """Return run.json as this command begins to train."""
    return replace(
        initial,
        classes=trainer.engine.classes,
        start_fingerprint=(stored or initial).start_fingerprint,
        best_epoch=stored.best_epoch if stored else None,
        paths=trainer.describe_paths(),
        machine=machine,
        threads=torch.get_num_threads(),
        ranks=trainer.ranks.count,
        split=trainer.engine.split,
    )


@contextmanager
def _claimed(folder: RunFolder, prepared: PreparedRun, metadata: RunMetadata) -> Iterator[None]:
    """Hold the folder for training. A run that fails before it has stored any weights leaves nothing behind."""
    is_new_folder = not folder.path.exists()
    requested = prepared.requested
    with folder.locked():
        stored = requested.find_in(folder)  # asked again, now that nobody else can write
        if stored is not None and stored.finished:
            raise ToughenError(f"Another process has just finished {folder.path}; nothing is left to do.")
        try:
            folder.begin(requested.config.tables(), metadata, requested.identity, prepared.splits.record)
            folder.reserve_room(prepared.module.state_dict())
            yield
        except BaseException:
            folder.release_room()
            folder.remove_if_untrained(remove_folder=is_new_folder)
            raise


def _finished_run(
    prepared: PreparedRun, history: History, folder: RunFolder | None, failure: StorageFailure | None
) -> Run:
    path = folder.path if folder else None
    not_stored = None
    if failure is not None:
        path = failure.rescued_to
        not_stored = not_stored_warning(failure.reason, failure.rescued_to)
    config = prepared.resolution.config
    info = replace(_model_info(prepared), history=history.lines, path=path)
    write_names_to_config(prepared.module, info.class_names)
    remember(history.best_weights, info)
    return Run(set_mode(prepared.module, training=False), info, config, history.best_epoch, not_stored)


def _model_info(prepared: PreparedRun) -> ModelInfo:
    """Return what is known of the run's model, whatever its weights."""
    splits = prepared.splits
    return ModelInfo(
        image_format=splits.image_format,
        class_names=splits.train.class_names,
        record=splits.record,
        config=prepared.resolution.config.tables(),
        classes=splits.train.classes,
        commits=prepared.requested.metadata.commits or {},
    )
