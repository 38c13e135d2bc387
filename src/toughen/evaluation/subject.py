"""The model under test, from whatever names it: a module, a run, or an architecture with a weight file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from toughen.data import (
    Data,
    ImageFormat,
    ImageSet,
    ImageStatistics,
    Sizing,
    SplitRecord,
    open_source,
    open_test,
    source_name,
)
from toughen.models import (
    Normalize,
    build_from_weights,
    build_timm,
    call_factory,
    is_architecture,
    is_factory,
    is_timm,
    load_weights,
    read_weights,
    usual_side,
)
from toughen.runs import RunFolder, restore
from toughen.threats import Threat, norm_name
from toughen.utils.errors import ToughenError
from toughen.utils.modules import copy_module

Channels = float | Sequence[float] | None


@dataclass
class Subject:
    model: nn.Module | str  # a name, until the images' shape is known
    config: dict[str, Any] = field(default_factory=dict)  # of its run, if it has one
    class_names: tuple[str, ...] | None = None
    form: ImageFormat | None = None
    membership: SplitRecord = field(default_factory=SplitRecord)
    warnings: list[str] = field(default_factory=list)  # about its test images

    @classmethod
    def named(cls, name: object, model: nn.Module | str | None = None, checkpoint: str = "best") -> Subject:
        if isinstance(name, nn.Module):
            return cls(name)
        if not isinstance(name, str | PathLike):
            raise ToughenError(f"The model is a {type(name).__name__}; pass a torch.nn.Module or a run's folder.")
        if not RunFolder(name).is_run() and is_factory(str(name)):
            return cls(call_factory(str(name)))
        if not RunFolder(name).is_run() and is_architecture(str(name)):
            return cls(str(name))
        if Path(name).is_file():
            raise ToughenError(f"{name} is a file; name its architecture, and pass the file as --weights.")
        folder = RunFolder.existing(name)
        facts, module = folder.facts(), restore(folder, model, checkpoint)
        return cls(module, folder.config(), tuple(facts.class_names or ()), facts.form, folder.membership())

    def test_images(
        self, data: Data | None, limit: int | None, image_size: int | None = None, progress: bool = False
    ) -> ImageSet:
        """Files are brought to a run's form. Arrays are only if its own images were resized."""
        if limit is not None and limit < 1:
            raise ToughenError(f"A limit of {limit} leaves no image; use 1 or more.")
        if image_size is not None and (self.form or not 1 <= image_size <= 4096):
            raise ToughenError(
                "An image size runs from 1 to 4096, and a run has its own; drop or change --image-size."
            )
        if data is None and "data" not in self.config:
            raise ToughenError("The model does not know where its test images are; name them with --data.")
        source = open_source(self.config["data"] if data is None else data, progress)
        own = data is None or source_name(data) == self.config.get("data", "")
        form = self.form if not source.in_memory or "image_size" in self.config else None
        sizing = Sizing(image_size, usual_side(self.model if isinstance(self.model, str) else None), form)
        test = open_test(source, sizing, limit, self.membership, own, progress)
        images = test.images
        self.warnings = []
        if test.all_seen:
            self.warnings.append(
                "The model was trained on these very images, so this figure overstates its accuracy."
            )
        if test.left_out:
            self.warnings.append(f"{test.left_out} images were left out, as the model was trained on them.")
        if self.form and images.shape != self.form.shape:
            trained, given = ("x".join(map(str, shape)) for shape in (self.form.shape, images.shape))
            raise ToughenError(
                f"The run was trained on {trained} images, but these are {given}; pass data like its own."
            )
        return images.relabelled(self.class_names)

    def threat(self, norm: str | None, eps: float | str | None, images: ImageSet) -> Threat:
        """Whatever is left out comes from the run, or else suits the images."""
        norm = norm_name(norm or self.config.get("norm", "linf"))
        if eps is None and norm == self.config.get("norm"):
            eps = self.config["eps"]
        return ImageStatistics.of(images).threat(norm) if eps is None else Threat(norm, eps)

    def module(
        self,
        shape: Sequence[int],
        weights: str | PathLike[str] | None = None,
        mean: Channels = None,
        std: Channels = None,
    ) -> nn.Module:
        if self.config and not (weights is None and mean is None and std is None):
            raise ToughenError("A run holds its own weights and normalisation; drop --weights, --mean and --std.")
        if isinstance(self.model, nn.Module):
            module = self.model
            if weights is not None:
                load_weights(module := copy_module(module), read_weights(weights), str(weights))
        elif weights is None and is_timm(self.model):
            module = build_timm(self.model, shape, None, pretrained=True)
        elif weights is None:
            raise ToughenError(f"{self.model} is an untrained architecture; add --weights FILE, or name a run.")
        else:
            module = build_from_weights(self.model, shape, read_weights(weights), str(weights))
        if mean is None and std is None:
            return module
        if any(isinstance(layer, Normalize) for layer in module.modules()):
            raise ToughenError(
                "The model normalises its input itself, so it would happen twice; drop --mean and --std."
            )
        wrapped = nn.Sequential(Normalize.checked(mean, std, shape[0]), module)
        wrapped.training = module.training
        wrapped[0].to(next(module.parameters(), wrapped.get_buffer("0.mean")))
        return wrapped
