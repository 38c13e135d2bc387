"""`toughen evaluate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit, Option

import toughen
from toughen.cli import options

_EXIT_STATUS_OF_FAILED_GATES = 1


def evaluate(
    context: Context,
    subject: options.Subject,
    data: options.Data = None,
    attacks: options.Attacks = "cascade",
    norm: options.Norm = None,
    eps: options.Eps = None,
    limit: options.Limit = None,
    classes: options.Classes = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    image_folder: options.ImageFolder = None,
    image_size: options.ImageSize = None,
    crop_pct: options.CropPct = None,
    crop_mode: options.CropMode = None,
    interpolation: options.Interpolation = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    sources: options.Sources = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write the adversarial images here, as PNG.")] = None,
    per_image: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write each image's label and answers, weakest image first.")
    ] = None,
    min_robust: Annotated[
        str | None, Option(metavar="SHARE", help="Exit with 1 below this robust accuracy, such as 0.4 or 40%.")
    ] = None,
    min_clean: Annotated[str | None, Option(metavar="SHARE", help="Exit with 1 below this clean accuracy.")] = None,
    baseline: Annotated[
        Path | None,
        Option(metavar="FILE.json", help="Exit with 1 if clearly worse than this earlier output of --json."),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    model: options.OwnModel = None,
    checkpoint: options.Checkpoint = "best",
    assignments: options.EngineAssignments = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model's accuracy under attack.

    It prints the clean and the robust accuracy on the test images, and the weakest classes. A run brings its own
    data and threat. The exit status is 1 if a minimum or a baseline is not met, and 2 after a mistake.

    \b
    toughen evaluate hf:microsoft/resnet-50 --data photos --eps 2/255
    toughen evaluate runs/hardened --min-robust 40% --per-image rows.csv
    """
    from toughen.audit import Advisor
    from toughen.cli import output

    result = toughen.evaluate(
        subject,
        data,
        norm=norm,
        eps=eps,
        save=save,
        per_image=per_image,
        min_robust=min_robust,
        min_clean=min_clean,
        baseline=baseline,
        attacks=attacks,
        seed=seed,
        limit=limit,
        classes=classes,
        image_column=image_column,
        label_column=label_column,
        image_folder=image_folder,
        image_size=image_size,
        crop_pct=crop_pct,
        crop_mode=crop_mode,
        interpolation=interpolation,
        weights=weights,
        mean=options.parse_channels(mean),
        std=options.parse_channels(std),
        sources=sources,
        device=device,
        model=model,
        checkpoint=checkpoint,
        engine=options.parse_engine_settings(assignments),
        distributed=True,
    )
    if as_json:
        output.print_json_result(result)
    else:
        output.print_result(result, Advisor(subject, _given_options(context)))
    if result.gate is not None and not result.gate.passed:
        raise Exit(_EXIT_STATUS_OF_FAILED_GATES)


def _given_options(context: Context) -> dict[str, Any]:
    """Return the command's options that differ from their defaults, by flag."""
    values = {parameter: context.params[str(parameter.name)] for parameter in context.command.params}
    return {parameter.opts[0]: value for parameter, value in values.items() if value != parameter.default}
