"""The one loader: from whatever names a model to its module and all that is known of it."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toughen.data import ImageSet, Resize, ResizeChoice, Sizing, fitting_outputs
from toughen.models.checkpoints import load_weights, read_checkpoint
from toughen.models.exports import with_export_metadata
from toughen.models.files import ModelFile, ModelPath, in_any_batch, open_model_file
from toughen.models.info import ModelInfo
from toughen.models.named_network import BuiltInNetwork, LibraryNetwork, NamedNetwork
from toughen.models.output_names import names_in_config, write_names_to_config
from toughen.models.preprocessing import Normalize, network_weights, normalized
from toughen.models.rebuilding import build_from_weights, with_new_head
from toughen.models.recognition import recognise, recognise_key, remember
from toughen.models.spec import (
    Factory,
    Model,
    ModelSpec,
    StoredRun,
    TrainedModel,
    parse_model,
    parse_model_name,
    run_folder,
)
from toughen.models.variants import find_variant
from toughen.models.weight_file import WeightFile, split_key
from toughen.runs import RunFolder, Weights
from toughen.utils.errors import ToughenError, brief
from toughen.utils.isolation import require_isolated
from toughen.utils.modules import copy_module, in_mode, set_mode
from toughen.utils.plugins import imported

type Channels = float | Sequence[float] | None
type WeightSource = TrainedModel | str | PathLike[str]

_IMAGE_SIZE_OF_OWN_MODULES = 224
_IMAGES_TO_TELL_VARIANTS = 64


@dataclass(frozen=True)
class LoadedModel:
    """A model with all that is known of it. A named network is built only once the images' shape is known."""

    network: NamedNetwork | nn.Module
    info: ModelInfo = field(default_factory=ModelInfo)
    weights: Weights | None = None  # to load into the network
    weights_origin: str = ""  # names them in messages
    factory: Callable[..., Any] | None = None  # the user's function that made the module
    is_run: bool = False  # it was named as a run
    is_recognised: bool = False  # nothing but its weights ties it to the run that `info` describes
    mean: Channels = None  # of a normalisation to put in front of the network, or in place of its library's
    std: Channels = None

    @property
    def name(self) -> str | None:
        """The name of the network, or None for the user's own module."""
        return self.network.name if isinstance(self.network, NamedNetwork) else None

    @property
    def config_files(self) -> dict[str, Any] | None:
        """The JSON files that define a model from the Hub or from a folder."""
        if isinstance(self.network, LibraryNetwork) and self.network.config_files is not None:
            return dict(self.network.config_files)
        return None

    @property
    def is_backbone(self) -> bool:
        """Whether it is just an architecture of timm or torchvision, which training fits to the data's size."""
        return isinstance(self.network, LibraryNetwork) and not (self.config_files or self.info.threat)

    @property
    def resizes_arrays(self) -> bool:
        """Whether arrays of another size are resized for it. Otherwise they are its input as they are."""
        if self.config_files or isinstance(self.network, ModelFile):
            return True
        if self.is_run and self.info.image_format:
            return "image_size" in self.info.config or self.info.image_format.resize != Resize()
        return self.weights is None and not self.info.config

    @property
    def knows_normalisation(self) -> bool:
        """Whether the user, a run or the model's own files say how its weights expect pixels to be normalised."""
        if self.mean is not None or self.std is not None or self.info.threat or self.config_files:
            return True
        if isinstance(self.network, nn.Module):
            return any(isinstance(layer, Normalize) for layer in self.network.modules())
        return self.weights is None or "normalize.mean" in self.weights

    def with_class_names(self, names: tuple[str, ...] | None) -> LoadedModel:
        """Return the model with these names for its outputs, in place of its own."""
        return replace(self, info=replace(self.info, class_names=names))

    def sizing(self, image_size: int | None, chosen: ResizeChoice) -> Sizing:
        """Return how to size images for this model, given what the user has chosen."""
        own = self.info.image_format
        sizing = Sizing(image_size, _IMAGE_SIZE_OF_OWN_MODULES, own, own.levels if own else None, chosen=chosen)
        if isinstance(self.network, BuiltInNetwork):
            return sizing._replace(usual_size=self.network.usual_image_size)
        if isinstance(self.network, LibraryNetwork):
            usual = self.network.card.image_format
            return sizing._replace(usual_size=usual.height, usual_resize=usual.resize)
        return sizing

    def as_variant_for(self, images: ImageSet) -> LoadedModel:
        """Return the model as the variant of a built-in network that someone else's weights are of."""
        if not isinstance(self.network, BuiltInNetwork) or self.weights is None or self.info.threat:
            return self

        def build(name: str) -> nn.Module:
            return replace(self, network=BuiltInNetwork(name)).module(images.shape)

        some = images[:: math.ceil(len(images) / _IMAGES_TO_TELL_VARIANTS)].pixels(torch.float32).cpu()
        variant = find_variant(self.network.name, build, some, self.weights_origin)
        if variant.note is None:
            return self
        notes = {**self.info.notes, "architecture-variant": variant.note}
        return replace(self, network=BuiltInNetwork(variant.name), info=replace(self.info, notes=notes))

    def module(self, shape: Sequence[int]) -> nn.Module:
        """Return the model for images of `shape`. The caller's module is never changed."""
        module = in_any_batch(self._bare_module(shape))
        if self.weights is not None:  # so the module is not the caller's
            write_names_to_config(module, self.info.class_names)
        if self.is_run:
            set_mode(module, training=False)
        return self._with_chosen_normalisation(module, shape[0])

    def module_to_train(self, images: ImageSet, normalize: Normalize, pretrained: bool) -> nn.Module:
        """Return a module that training may change. A named network gets a head for the images' classes.

        Args:
            images: The training set.
            normalize: For a network that brings no normalisation of its own.
            pretrained: Whether to start from the network's published weights, if it has any.
        """
        if isinstance(self.network, nn.Module):
            return self.own_module_to_train(images)
        network = self.network
        shape = images.shape
        if self.weights is not None or (pretrained and self._has_head_for(images)):
            earlier = self._bare_module(shape)
            module = with_new_head(network, earlier, shape, images.classes, self._earlier_labels(images))
        elif isinstance(network, LibraryNetwork) and pretrained:
            module = network.build_pretrained(shape, images.classes)
        else:
            module = network.build(shape, images.classes, normalize)
        return self._with_chosen_normalisation(module, shape[0], to_train=True)

    def learned_from(self, pretrained: bool) -> str | None:
        """Return where the weights that training starts from were learned, if that is a known fact."""
        if self.weights is not None:
            return f"it starts from the weights of {self.weights_origin}"
        if self.info.config:
            return "it is the model of an earlier run"
        if pretrained and isinstance(self.network, LibraryNetwork):
            return f"{self.network.name} is pretrained"
        return None

    def _has_head_for(self, images: ImageSet) -> bool:
        """Return whether a published head has just these classes, or for the Hub or a folder, any of them."""
        if images.class_names is not None and images.class_names == self.info.class_names:
            return True
        if not (isinstance(self.network, LibraryNetwork) and self.config_files):
            return False
        earlier_labels = self._earlier_labels(images)
        if earlier_labels is None:
            return self.network.card.classes == images.classes
        return any(label is not None for label in earlier_labels)

    def _with_chosen_normalisation(self, module: nn.Module, channels: int, to_train: bool = False) -> nn.Module:
        """Return the module with the user's mean and deviation, in place of a library's or else in front of it."""
        if self.mean is None and self.std is None:
            if isinstance(self.network, LibraryNetwork) and self.network.card.mean is None:
                self._require_stored_normalisation()
            return module
        own = getattr(module, "normalize", None)
        may_replace = isinstance(self.network, LibraryNetwork) or (to_train and self.name is not None)
        if may_replace and isinstance(own, Normalize):
            module.normalize = own.replaced(self.mean, self.std)
            return module
        if any(isinstance(layer, Normalize) for layer in module.modules()):
            raise ToughenError(
                "The model normalises its input itself, so it would happen twice; drop --mean and --std."
            )
        normalize = Normalize.checked(self.mean, self.std, channels)
        if isinstance(self.network, BuiltInNetwork):
            return nn.Sequential(OrderedDict([("normalize", normalize), *module.named_children()]))
        return normalized(normalize, {"network": module})

    def _require_stored_normalisation(self) -> None:
        if network_weights(self.weights or {}) is None:
            raise ToughenError(
                f"{self.name} was saved without its image processor, so its normalisation is unknown; save that "
                "beside it, or give --mean and --std (0 and 1 for none)."
            )

    def _bare_module(self, shape: Sequence[int]) -> nn.Module:
        if isinstance(self.network, ModelFile):
            self.network.prepare(shape)
        if isinstance(self.network, nn.Module):
            if self.weights is None:
                return _with_gradients(self.network)
            module = self._private_copy(self.network)
            load_weights(module, self.weights, self.weights_origin)
            if module is not self.network:
                require_isolated(module, self.network, shape, modes=[False])
            return module
        if self.weights is not None:
            return build_from_weights(self.network, shape, self.weights, self.weights_origin)
        published = self.network.build_pretrained(shape, None)
        if published is None:
            raise ToughenError(f"{self.name} is an untrained architecture; add --weights FILE, or name a run.")
        return published

    def _private_copy(self, module: nn.Module) -> nn.Module:
        """Return a module that may be changed. A factory's is nobody else's, so it needs no copy."""
        if self.factory is not None:
            return module
        try:
            return copy_module(module)
        except (TypeError, RuntimeError) as error:
            raise ToughenError(
                f"toughen works on a copy of the module, which cannot be made ({brief(error)}); "
                "remove what copy.deepcopy cannot copy, or pass a file.py:factory."
            ) from error

    def own_module_to_train(self, images: ImageSet) -> nn.Module:
        """Return the user's own module as training starts from it. Lazy layers get their size from `images`."""
        original = self.network
        assert isinstance(original, nn.Module), "a named network is built by `module_to_train`"
        module = self._private_copy(original)
        if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
            with torch.no_grad(), in_mode(module, training=False):
                module(images[:2].pixels(torch.float32).to(next(module.parameters()).device))
        if module is not original:
            require_isolated(module, original, images.shape, modes=[False, True])
        if not all(isinstance(value, torch.Tensor) for value in module.state_dict().values()):
            raise ToughenError(
                "The model's state_dict holds more than tensors, which a run cannot store; use buffers."
            )
        if self.weights is not None:
            load_weights(module, self.weights, self.weights_origin)
        module.zero_grad()
        if not any(parameter.dtype == torch.float64 for parameter in module.parameters()):
            module.float()
        return self._with_chosen_normalisation(module, images.shape[0])

    def _earlier_labels(self, images: ImageSet) -> list[int | None] | None:
        """Return each class's output in the earlier run, if both have class names."""
        if not (self.info.class_names and images.class_names):
            return None
        if images.class_names == self.info.class_names:  # of which some may be alike, as two of ImageNet's are
            return list(range(images.classes))
        fitting = fitting_outputs(images.class_names, self.info.class_names)
        return [outputs[0] if len(outputs) == 1 else None for outputs in fitting]


def load_model(
    model: Model | ModelSpec,
    *,
    own_module: nn.Module | str | None = None,
    checkpoint: str = "best",
    weights: WeightSource | None = None,
    mean: Channels = None,
    std: Channels = None,
) -> LoadedModel:
    """Open any model. Only a `file.py:factory` that the caller names can run code; a stored run never does.

    Args:
        model: A module, a run, a network's name or "file.py:factory"; or what `parse_model` has made of one.
        own_module: For a run of the user's own module: that module, or "file.py:factory".
        checkpoint: "best" or "last", for a run.
        weights: A weight file or a run, to load into a model that is not a run.
        mean: With `std`, the normalisation that such a model expects.
        std: See `mean`.
    """
    spec = model if isinstance(model, NamedNetwork | Factory | ModelPath | StoredRun) else parse_model(model)
    if isinstance(spec, ModelPath):
        if weights is not None:
            raise ToughenError(f"{spec.path} holds its own weights; drop --weights.")
        return _load_file(spec, mean, std)
    if isinstance(spec, StoredRun | TrainedModel):
        if not (weights is None and mean is None and std is None):
            raise ToughenError("A run holds its own weights and normalisation; drop --weights, --mean and --std.")
        if isinstance(spec, StoredRun):
            return _load_run(spec.folder, own_module, checkpoint)
        if checkpoint != "best":
            return _load_run(spec.folder(), spec.model, checkpoint)
        return LoadedModel(spec.model, spec.info, is_run=True)
    loaded = replace(_open_network(spec), mean=mean, std=std)
    if weights is not None:
        return _with_weights(loaded, weights, checkpoint)
    if isinstance(loaded.network, nn.Module):
        info = recognise(loaded.network.state_dict())
        return replace(loaded, info=info if info.config else _published_info(loaded), is_recognised=True)
    return replace(loaded, info=_published_info(loaded))


def stored_network(folder: RunFolder) -> NamedNetwork | None:
    """Return the network of a stored run, or None if it was trained from the user's own module."""
    spec = parse_model_name(folder.config().get("model", ""))
    if isinstance(spec, LibraryNetwork):
        return replace(spec, stored_files=folder.metadata().network)
    return spec if isinstance(spec, NamedNetwork) else None


def _open_network(spec: NamedNetwork | Factory | nn.Module) -> LoadedModel:
    if not isinstance(spec, Factory):
        return LoadedModel(spec)
    with imported(spec.name) as factory:
        module = factory()
    if not isinstance(module, nn.Module):
        raise ToughenError(f"{spec.name} returned a {type(module).__name__}; it must return a torch.nn.Module.")
    return LoadedModel(module, factory=factory)


def _load_file(file: ModelPath, mean: Channels, std: Channels) -> LoadedModel:
    module, info = open_model_file(file)
    takes_pixels = info.threat is not None or module.input.dtype == torch.uint8
    if takes_pixels and not (mean is None and std is None):
        raise ToughenError(f"{file.path} takes pixels, and normalises them itself; drop --mean and --std.")
    run = recognise_key(info.weights_key or "")
    return LoadedModel(module, run or info, is_recognised=run is not None, mean=mean, std=std)


def _with_gradients(module: nn.Module) -> nn.Module:
    """Return the module, or a copy if it was made in inference mode, whose tensors autograd refuses."""
    tensors = (
        tensor for tensor in chain(module.parameters(), module.buffers()) if not nn.parameter.is_lazy(tensor)
    )
    return copy_module(module) if any(tensor.is_inference() for tensor in tensors) else module


def _load_run(folder: RunFolder, own_module: nn.Module | str | None, checkpoint: str) -> LoadedModel:
    spec = stored_network(folder) if own_module is None else parse_model(own_module, prefer_run=False)
    if not isinstance(spec, NamedNetwork | Factory | nn.Module):
        factory = folder.config().get("model", "file.py:factory")
        raise ToughenError(
            f"{folder.path} was trained from your own module, so pass that too: "
            f"load(run, model=module) in Python, or --model {factory}."
        )
    return replace(_with_weights(_open_network(spec), folder.path, checkpoint), is_run=True)


def _with_weights(loaded: LoadedModel, source: WeightSource, checkpoint: str) -> LoadedModel:
    if isinstance(source, TrainedModel) and source.info.path is None:
        return replace(_holding(loaded, source.model.state_dict(), "the run"), info=source.info)
    path = source.folder().path if isinstance(source, TrainedModel) else Path(source).expanduser()
    if path.is_dir():
        folder = run_folder(path)
        return _with_weights_of_run(loaded, folder, folder.weights(checkpoint), str(path))
    path, key = split_key(path)
    folder = RunFolder(path.parent)
    if folder.owns(path.name) and path.suffix == ".safetensors":
        return _with_weights_of_run(loaded, folder, read_checkpoint(path).tensors, str(path))
    return _with_weight_file(loaded, WeightFile.read(path, key, loaded.network))


def _with_weights_of_run(loaded: LoadedModel, folder: RunFolder, weights: Weights, origin: str) -> LoadedModel:
    runs_network = stored_network(folder)
    if runs_network is not None and runs_network.name == loaded.name:
        loaded = replace(loaded, network=runs_network)  # it has the run's copy of the config files
    info = ModelInfo.of_run(folder)
    remember(weights, info)
    return replace(_holding(loaded, weights, origin), info=info)


def _holding(loaded: LoadedModel, weights: Weights, origin: str) -> LoadedModel:
    """Return the model with weights to load. A normalisation that a run has put around a module is taken off."""
    network = loaded.network
    if isinstance(network, LibraryNetwork):
        return replace(loaded, network=network.for_weights(weights), weights=weights, weights_origin=origin)
    bare = network_weights(weights)
    if bare is None or not isinstance(network, nn.Module) or network_weights(network.state_dict()) is not None:
        return replace(loaded, weights=weights, weights_origin=origin)
    mean, std = (weights[f"normalize.{name}"].flatten().tolist() for name in ("mean", "std"))
    return _with_default_normalisation(replace(loaded, weights=bare, weights_origin=origin), mean, std)


def _with_default_normalisation(loaded: LoadedModel, mean: list[float], std: list[float]) -> LoadedModel:
    """Return the model with this mean and deviation, except where the user has given their own."""
    return replace(
        loaded, mean=mean if loaded.mean is None else loaded.mean, std=std if loaded.std is None else loaded.std
    )


def _with_weight_file(loaded: LoadedModel, file: WeightFile) -> LoadedModel:
    """Return the model with a file's weights, and what is known of them: from their run, the file or a library."""
    notes = file.notes(is_normalisation_chosen=loaded.mean is not None or loaded.std is not None)
    loaded = _holding(loaded, file.found.weights, str(file.path))
    if file.normalisation is not None:
        loaded = _with_default_normalisation(loaded, *file.normalisation)
    info = recognise(file.found.as_saved)
    if info.config:
        return replace(loaded, info=replace(info, notes=notes), is_recognised=True)
    info = _published_info(loaded) if file.metadata is None else ModelInfo.of_export(file.metadata, file.path)
    return replace(loaded, info=replace(info, notes=notes))


def _published_info(loaded: LoadedModel) -> ModelInfo:
    """Return what a library says of the model. Weights with another head are for other data, so less holds."""
    network = loaded.network
    if isinstance(network, nn.Module):
        return ModelInfo(class_names=names_in_config(network))
    if not isinstance(network, LibraryNetwork):
        return ModelInfo()
    card = network.card
    head_keys = tuple(f"{layer}.weight" for layer in network.library_head()) if loaded.weights else ()
    heads = [tensor for key, tensor in (loaded.weights or {}).items() if key.endswith(head_keys)]
    has_same_head = loaded.weights is None or any(head.shape[:1] == (card.classes,) for head in heads)
    knows_format = card.knows_size and (has_same_head or network.config_files is not None)
    info = ModelInfo(card.image_format if knows_format else None, card.class_names if has_same_head else None)
    return with_export_metadata(info, network.folder) if loaded.weights is None else info
