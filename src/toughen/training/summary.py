"""What a run says of its choices before it starts, and of each epoch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from toughen.config import FINETUNE, Config, Resolution
from toughen.data import ImageSet, Resize, Splits, class_sizes, is_uneven

_SHOWN_CLASSES = 10
_FEW_PHOTOS = 5000
_EPOCH_FIGURES = {
    "loss": "loss {:.3f}",
    "train_accuracy": "train accuracy {:.1%}",
    "backward_passes": "{:.1f} backward passes",
    "validation_clean": "validation clean {:.1%}",
    "validation_robust": "robust {:.1%}",
    "validation_balanced": "balanced {:.1%}",
    "seconds": "{:.1f} s",
}


def describe_epoch(line: Mapping[str, Any], config: Config, fraction_done: float) -> str:
    """Return the line to print for an epoch's metrics."""
    forms = dict(_EPOCH_FIGURES)
    if "natural" not in config.method.split("+"):
        forms["train_accuracy"] += " under attack"
    figures = ", ".join(form.format(line[name]) for name, form in forms.items() if name in line)
    if config.epochs is None:
        return f"Epoch {line['epoch']} ({fraction_done:.0%} of the time): {figures}"
    return f"Epoch {line['epoch']}/{config.epochs}: {figures}"


def describe_run(
    resolution: Resolution,
    model: nn.Module,
    splits: Splits,
    training_images: ImageSet,
    validation_count: int,
    place: str,
) -> str:
    """Return the lines to print before training.

    Args:
        resolution: The settings, and the presets behind them.
        model: The model as it starts.
        splits: The data.
        training_images: Those that are left to train on.
        validation_count: How many images choose the best epoch.
        place: From `describe_place`.
    """
    config = resolution.config
    is_fine_tuning = any(preset.name == FINETUNE for preset in resolution.presets)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    reasons = [f"{preset.name}, as {preset.reason}" for preset in resolution.presets]
    lines = [
        f"{'Fine-tuning' if is_fine_tuning else 'Training'} {config.model or type(model).__name__} "
        f"({parameters:,} parameters) with {config.method} against {config.threat}.",
        f"Preset {'; and '.join(reasons)}. --preset overrides it.",
        _describe_classes(training_images),
        *_describe_balance(training_images, config),
        _describe_images(splits, config, len(training_images), validation_count),
        _describe_mirroring(config, resolution.is_mirrorable),
        f"{_describe_length(config)}, batch {config.batch_size}, {config.optimizer.name} at {config.lr:g} "
        f"({config.schedule.name}), on {place}.",
    ]
    images = splits.train
    if not is_fine_tuning and images.mapped and min(images.shape[1:]) >= 64 and len(images) < _FEW_PHOTOS:
        lines.append("On so few photos, a pretrained model usually does better: --model timm:resnet18.a1_in1k.")
    return "\n".join(lines)


def describe_place(device: torch.device, processes: int, micro_batches: int) -> str:
    """Return where and how the batches run."""
    place = str(device)
    if processes > 1:
        place += f" and {processes - 1} more"
    if micro_batches > 1:
        place += f", each batch in {micro_batches} pieces"
    return place


def _describe_classes(images: ImageSet) -> str:
    sizes = class_sizes(images.labels)
    listed = ", ".join(f"{images.class_name(label)} ({sizes[label]:,})" for label in list(sizes)[:_SHOWN_CLASSES])
    if len(sizes) > _SHOWN_CLASSES:
        listed += f", ...; {min(sizes.values()):,} to {max(sizes.values()):,} each"
    return f"{len(sizes):,} classes, with their training images: {listed}."


def _describe_balance(images: ImageSet, config: Config) -> list[str]:
    sizes = class_sizes(images.labels)
    if not is_uneven(sizes.values()):
        return ["Each class is drawn equally often, as balance is on."] if config.balance else []
    rarest = min(sizes, key=sizes.__getitem__)
    ratio = max(sizes.values()) / sizes[rarest]
    uneven = f"The largest class has {ratio:,.0f} times the images of {images.class_name(rarest)}"
    if config.balance:
        return [f"{uneven}, so rare classes are drawn more often; --set balance=false overrides it."]
    return [f"{uneven}, and balance is off, so the model may ignore the rare classes."]


def _describe_images(splits: Splits, config: Config, training_images: int, validation_images: int) -> str:
    uses = [f"{training_images:,} to train"]
    if validation_images:
        origin = " (the data's own)" if splits.validation else ""
        uses.append(f"{validation_images:,} to choose the best epoch{origin}")
    if splits.test:
        uses.append(f"{len(splits.test):,} {'held out to test' if splits.record.held_out else 'to test'}")
    if splits.extra:
        uses.append(f"{len(splits.extra):,} extra as {config.extra.share:.0%} of each batch")
    shape = "x".join(map(str, splits.train.shape))
    size = f"{'resized to' if splits.image_size else 'of'} {shape}"
    resize = splits.image_format.resize
    if resize != Resize():
        size = f"of {shape}, {resize.describe(splits.train.shape[1:])}"
    crops = f" Random crops shift them by up to {config.augment.crop} pixels." if config.augment.crop else ""
    return f"Images {size}: {', '.join(uses)}.{crops}"


def _describe_mirroring(config: Config, is_mirrorable: bool) -> str:
    if config.augment.flip and is_mirrorable:
        return "Images are mirrored, as this set is known to keep its classes in a mirror."
    if config.augment.flip:
        return "Images are mirrored, as augment.flip asks; that merges classes such as b and d."
    if is_mirrorable:
        return "Images are not mirrored, as augment.flip is off."
    return (
        "Images are not mirrored, as that can merge classes such as b and d. If it cannot with yours, add "
        "--set augment.flip=true."
    )


def _describe_length(config: Config) -> str:
    count = config.minutes or config.epochs
    unit = "minute" if config.minutes else "epoch"
    length = f"{count:g} {unit}" if count == 1 else f"{count:g} {unit}s"
    return length if config.validation else f"{length} (the last epoch is kept)"
