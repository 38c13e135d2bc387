"""What a run says of its choices before it starts."""

from toughen.data import Splits
from toughen.training.trainer import Trainer

_SHOWN_CLASSES = 10
_FEW_PHOTOS = 5000


def describe(trainer: Trainer, splits: Splits, validation: int, fine_tuning: bool) -> str:
    config, parameters = trainer.config, sum(parameter.numel() for parameter in trainer.model.parameters())
    images, names = splits.train, splits.train.class_names or ()
    listed = ", ".join(names[:_SHOWN_CLASSES]) + ", ..." * (len(names) > _SHOWN_CLASSES)
    uses = [f"{len(trainer.data):,} to train"]
    if validation:
        uses.append(f"{validation:,} to choose the best epoch" + " (the data's own)" * bool(splits.validation))
    if splits.test:
        uses.append(f"{len(splits.test):,} {'held out ' * bool(splits.record.held_out)}to test")
    if splits.extra:
        uses.append(f"{len(splits.extra):,} extra as {config.extra.share:.0%} of each batch")
    length = config.minutes or config.epochs
    lines = [
        f"{'Fine-tuning' if fine_tuning else 'Training'} {config.model or type(trainer.model).__name__} "
        f"({parameters:,} parameters) with {config.method} against {config.threat}.",
        f"{images.classes:,} classes{': ' * bool(names)}{listed}.",
        f"Images {'resized to' if splits.image_size else 'of'} {'x'.join(map(str, images.shape))}: "
        f"{', '.join(uses)}; "
        f"crop {config.augment.crop}, {'mirrored' if config.augment.flip else 'not mirrored'}.",
        f"{length:g} {'minute' if config.minutes else 'epoch'}{'s' * (length != 1)}"
        f"{'' if validation else ' (the last epoch is kept)'}, batch {config.batch_size}, "
        f"{config.optimizer.name} at {config.lr:g} ({config.schedule.name}), on {trainer.engine.device}"
        + f" and {trainer.ranks.count - 1} more" * (trainer.ranks.count > 1)
        + f", each batch in {trainer.engine.split} pieces" * (trainer.engine.split > 1)
        + ".",
    ]
    if not fine_tuning and images.mapped and min(images.shape[1:]) >= 64 and len(images) < _FEW_PHOTOS:
        lines.append("On so few photos, a pretrained model usually does better: --model timm:resnet18.a1_in1k.")
    return "\n".join(lines)
