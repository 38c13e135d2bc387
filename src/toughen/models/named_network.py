"""Networks that are built from a name: toughen's own, and those of timm, torchvision and transformers."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from toughen.data import ImageFormat
from toughen.models.architectures import build_architecture, head_layer
from toughen.models.preprocessing import Normalize, normalized
from toughen.utils.errors import ToughenError


@dataclass(frozen=True)
class NamedNetwork(ABC):
    """A network that can be built from its name alone, so without running any code of the user's."""

    name: str

    @abstractmethod
    def head_layers(self, shape: Sequence[int]) -> list[str]:
        """Return the names of the layers that have a row for each class."""

    @abstractmethod
    def build(self, shape: Sequence[int], classes: int, normalize: Normalize | None) -> nn.Module:
        """Return the network with random weights, for images of `shape` (channels, height, width)."""

    def build_pretrained(self, shape: Sequence[int], classes: int | None) -> nn.Module | None:
        """Return the network with its published weights, or None if there are none. `classes` gives a new head."""
        return None


class BuiltInNetwork(NamedNetwork):
    """One of toughen's own networks."""

    usual_image_size = 64  # they keep the full resolution through their first group of blocks

    def head_layers(self, shape: Sequence[int]) -> list[str]:
        return [head_layer(self.name, shape)]

    def build(self, shape: Sequence[int], classes: int, normalize: Normalize | None) -> nn.Module:
        return build_architecture(self.name, shape, classes, normalize)


@dataclass(frozen=True)
class ModelCard:
    """What a library records of a model's weights. The normalisation is None if it was not saved with them."""

    image_format: ImageFormat
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    classes: int  # 0 for a backbone without a head
    class_names: tuple[str, ...] | None
    knows_size: bool = True  # otherwise `image_format` is only the usual one


@dataclass(frozen=True)
class LibraryNetwork(NamedNetwork):
    """A network of another library. As a module it is the `network` behind the `normalize` that it expects.

    Attributes:
        stored_files: A run's copy of `config_files`, with which it opens when the model's source has gone.
    """

    library: ClassVar[str]  # its import name, and that of toughen's extra
    stored_files: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    @property
    @abstractmethod
    def card(self) -> ModelCard:
        """The preprocessing and the classes of the published weights."""

    @property
    def config_files(self) -> Mapping[str, Any] | None:
        """The JSON files that define the model, by name, or None if the library itself knows the name."""
        return None

    @property
    def folder(self) -> Path | None:
        """The folder that the model was saved to, if it is a local one."""
        return None

    @abstractmethod
    def library_head(self) -> list[str]:
        """Return the library's own names for the layers that have a row for each class."""

    @abstractmethod
    def create(self, shape: Sequence[int], classes: int | None, pretrained: bool) -> nn.Module:
        """Return the library's own module. `classes` is None for as many as the published weights have."""

    def save_folder(self, network: Any, card: ModelCard, folder: Path) -> None:
        """Write the library's own module for it to load again, with the preprocessing and names of `card`."""
        raise ToughenError(f"{self.library} has no folder format; export the model as a .pth file.")

    def for_weights(self, weights: Mapping[str, Tensor]) -> Self:
        """Return the variant of this network that the weights are of."""
        return self

    def with_present_names(self, weights: dict[str, Tensor], shape: Sequence[int]) -> dict[str, Tensor]:
        """Return the library's own state dict under the names that its modules have today."""
        return weights

    def head_layers(self, shape: Sequence[int]) -> list[str]:
        return [f"network.{layer}" for layer in self.library_head()]

    def build(self, shape: Sequence[int], classes: int, normalize: Normalize | None) -> nn.Module:
        return self._assemble(shape, classes, pretrained=False)

    def build_pretrained(self, shape: Sequence[int], classes: int | None) -> nn.Module:
        module = self._assemble(shape, classes, pretrained=True)
        if classes is not None:  # the libraries keep a head that happens to have the right size
            for layer in self.head_layers(shape):
                head: Any = module.get_submodule(layer)
                head.reset_parameters()
        return module

    def import_library(self) -> Any:
        """Return the library, which is an optional dependency."""
        try:
            return import_module(self.library)
        except ImportError:
            raise ToughenError(
                f"{self.name} needs {self.library}; install it with `pip install {self.library} torchvision`."
            ) from None

    def _stages(self, network: nn.Module) -> OrderedDict[str, nn.Module]:
        """Return all that follows the normalisation."""
        return OrderedDict(network=network)

    def _assemble(self, shape: Sequence[int], classes: int | None, pretrained: bool) -> nn.Module:
        """Return the network behind its normalisation, which also spreads a grey image over the colour channels."""
        channels, height, width = shape
        if channels == 1:
            channels = self.card.image_format.channels
        means = self.card.mean or (0.0,)
        stds = self.card.std or (1.0,)
        if len(means) != channels:
            means = (fmean(means),) * channels
        if len(stds) != channels:
            stds = (fmean(stds),) * channels
        network = self.create((channels, height, width), classes, pretrained)
        return normalized(Normalize(means, stds), self._stages(network))
