"""torchvision's classifiers: `torchvision:resnet50`, or `torchvision:resnet50.IMAGENET1K_V1` for other weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor, nn

from toughen.data import ImageFormat, Resize, crop_pct_of
from toughen.models.named_network import LibraryNetwork, ModelCard
from toughen.utils.errors import ToughenError, brief, unknown

TORCHVISION_PREFIX = "torchvision:"

_AUXILIARY_HEADS = {"googlenet": ["aux1.fc2", "aux2.fc2"], "inception_v3": ["AuxLogits.fc"]}
# By the start of the name. All others call it "fc".
_HEADS = {
    "alexnet": "classifier.6",
    "convnext": "classifier.2",
    "densenet": "classifier",
    "efficientnet": "classifier.1",
    "maxvit": "classifier.5",
    "mnasnet": "classifier.1",
    "mobilenet_v2": "classifier.1",
    "mobilenet_v3": "classifier.3",
    "squeezenet": "classifier.1",
    "swin": "head",
    "vgg": "classifier.6",
    "vit": "heads.head",
}


@dataclass(frozen=True)
class TorchvisionModel(LibraryNetwork):
    """A network of torchvision."""

    library = "torchvision"
    has_auxiliary_heads: bool = True  # for GoogLeNet and Inception, whose checkpoints come with and without them

    @cached_property
    def card(self) -> ModelCard:
        transforms = self._weights.transforms()
        (side,) = transforms.crop_size
        resize = Resize("center", crop_pct_of(side, transforms.resize_size[0]), transforms.interpolation.value)
        names = tuple(self._weights.meta["categories"])
        image_format = ImageFormat(3, side, side, resize=resize)
        return ModelCard(image_format, tuple(transforms.mean), tuple(transforms.std), len(names), names)

    def library_head(self) -> list[str]:
        head = next((head for start, head in _HEADS.items() if self._architecture.startswith(start)), "fc")
        if not self.has_auxiliary_heads:
            return [head]
        return [*_AUXILIARY_HEADS.get(self._architecture, ()), head]

    def for_weights(self, weights: Mapping[str, Tensor]) -> Self:
        heads = _AUXILIARY_HEADS.get(self._architecture, ())
        return replace(self, has_auxiliary_heads=any(head in key for head in heads for key in weights))

    def create(self, shape: Sequence[int], classes: int | None, pretrained: bool) -> nn.Module:
        channels, height, width = shape
        if channels != 3:
            raise ToughenError(
                f"{self.name} takes colour or grey images, not {channels} channels; use a timm model."
            )
        options: dict[str, Any] = {"num_classes": classes or self.card.classes}
        if self._architecture in _AUXILIARY_HEADS:
            # torchvision sets `transform_input` for its published weights, and what is fine-tuned from them has it.
            options |= {"aux_logits": self.has_auxiliary_heads, "transform_input": True, "init_weights": False}
        if self._architecture.startswith("vit"):
            options["image_size"] = height
        if self._architecture.startswith("maxvit"):
            options["input_size"] = (height, width)
        get_model: Callable[..., nn.Module] = self.import_library().models.get_model
        try:
            if not pretrained:
                return get_model(self._architecture, **options)
            network = get_model(
                self._architecture, weights=self._weights, **options | {"num_classes": self.card.classes}
            )
        except OSError as error:
            raise ToughenError(
                f"The weights of {self.name} cannot be downloaded ({brief(error)}); check the connection, or pass "
                "a state dict as --weights."
            ) from None
        except (ValueError, AssertionError) as error:
            raise ToughenError(
                f"{self.name} could not be built at {height}x{width} ({brief(error)}); drop or change --image-size."
            ) from None
        if classes is not None:
            fresh = get_model(self._architecture, **options)
            for layer in self.library_head():
                network.set_submodule(layer, fresh.get_submodule(layer))
        return network

    @property
    def _architecture(self) -> str:
        return self.name[len(TORCHVISION_PREFIX) :].partition(".")[0].lower()

    @cached_property
    def _weights(self) -> Any:
        models = self.import_library().models
        known = models.list_models(module=models)
        if self._architecture not in known:
            raise unknown("model", self.name, [TORCHVISION_PREFIX + name for name in known])
        choices = models.get_model_weights(self._architecture).__members__
        choice = self.name.partition(".")[2].upper() or "DEFAULT"
        if choice not in choices:
            raise unknown(f"weights of {self._architecture}", choice, choices)
        return choices[choice]
