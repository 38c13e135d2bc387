"""The one loader: from whatever names a model to its module and all that is known of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toughen.data import ImageSet, class_key
from toughen.models.checkpoints import load_weights, read_weights
from toughen.models.info import ModelInfo
from toughen.models.preprocessing import Normalize
from toughen.models.rebuilding import build_from_weights, with_new_head
from toughen.models.recognition import recognise, remember
from toughen.models.spec import (
    Factory,
    Model,
    ModelSpec,
    NamedNetwork,
    StoredRun,
    TimmModel,
    TrainedModel,
    parse_model,
    parse_model_name,
    run_folder,
)
from toughen.runs import RunFolder, Weights
from toughen.utils.errors import ToughenError, brief
from toughen.utils.isolation import require_isolated
from toughen.utils.modules import copy_module, in_mode
from toughen.utils.plugins import imported

type Channels = float | Sequence[float] | None
type WeightSource = TrainedModel | str | PathLike[str]

_IMAGE_SIZE_OF_OWN_MODULES = 224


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
    mean: Channels = None  # of a normalisation to put in front of the network
    std: Channels = None

    @property
    def name(self) -> str | None:
        """The name of the network, or None for the user's own module."""
        return self.network.name if isinstance(self.network, NamedNetwork) else None

    @property
    def usual_image_size(self) -> int:
        """The side that large images are resized to, unless the user or the model's run sets one."""
        if isinstance(self.network, NamedNetwork):
            return self.network.usual_image_size
        return _IMAGE_SIZE_OF_OWN_MODULES

    def module(self, shape: Sequence[int]) -> nn.Module:
        """Return the model for images of `shape`. The caller's module is never changed."""
        module = self._bare_module(shape)
        if self.is_run:
            module.eval()
        if self.mean is None and self.std is None:
            return module
        if any(isinstance(layer, Normalize) for layer in module.modules()):
            raise ToughenError(
                "The model normalises its input itself, so it would happen twice; drop --mean and --std."
            )
        normalize = Normalize.checked(self.mean, self.std, shape[0])
        normalize.to(next(module.parameters(), normalize.mean))
        wrapped = nn.Sequential(normalize, module)
        wrapped.training = module.training
        return wrapped

    def module_to_train(self, images: ImageSet, normalize: Normalize, pretrained: bool) -> nn.Module:
        """Return a module that training may change. A named network gets a head for the images' classes.

        Args:
            images: The training set.
            normalize: For a network that brings no normalisation of its own.
            pretrained: Whether to start from the network's published weights, if it has any.
        """
        if isinstance(self.network, nn.Module):
            return self.own_module_to_train(images)
        if self.weights is not None:
            earlier = self._bare_module(images.shape)
            return with_new_head(self.network, earlier, images.shape, images.classes, self._earlier_labels(images))
        if pretrained:
            module = self.network.build_pretrained(images.shape, images.classes)
            if module is not None:
                return module
        return self.network.build(images.shape, images.classes, normalize)

    def learned_from(self, pretrained: bool) -> str | None:
        """Return where the weights that training starts from were learned, if that is a known fact."""
        if self.weights is not None:
            return f"it starts from the weights of {self.weights_origin}"
        if self.info.config:
            return "it is the model of an earlier run"
        if pretrained and isinstance(self.network, TimmModel):
            return f"{self.network.name} is pretrained"
        return None

    def _bare_module(self, shape: Sequence[int]) -> nn.Module:
        if isinstance(self.network, nn.Module):
            if self.weights is None:
                return self.network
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
        if any(parameter.dtype == torch.float64 for parameter in module.parameters()):
            return module
        return module.float()

    def _earlier_labels(self, images: ImageSet) -> list[int | None] | None:
        """Return each class's output in the earlier run, if both have class names."""
        if not (self.info.class_names and images.class_names):
            return None
        labels = {class_key(name): label for label, name in enumerate(self.info.class_names)}
        return [labels.get(class_key(name)) for name in images.class_names]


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
    spec = model if isinstance(model, NamedNetwork | Factory | StoredRun) else parse_model(model)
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
        return replace(loaded, info=recognise(loaded.network.state_dict()), is_recognised=True)
    return loaded


def stored_network(folder: RunFolder) -> NamedNetwork | None:
    """Return the network of a stored run, or None if it was trained from the user's own module."""
    spec = parse_model_name(folder.config().get("model", ""))
    return spec if isinstance(spec, NamedNetwork) else None


def _open_network(spec: NamedNetwork | Factory | nn.Module) -> LoadedModel:
    if not isinstance(spec, Factory):
        return LoadedModel(spec)
    with imported(spec.name) as factory:
        module = factory()
    if not isinstance(module, nn.Module):
        raise ToughenError(f"{spec.name} returned a {type(module).__name__}; it must return a torch.nn.Module.")
    return LoadedModel(module, factory=factory)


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
        return replace(loaded, weights=source.model.state_dict(), weights_origin="the run", info=source.info)
    path = source.folder().path if isinstance(source, TrainedModel) else Path(source).expanduser()
    if path.is_dir():
        folder = run_folder(path)
        weights = folder.weights(checkpoint)
    else:
        folder = RunFolder(path.parent)
        weights = read_weights(path)
    loaded = replace(loaded, weights=weights, weights_origin=str(path))
    if not (path.is_dir() or folder.owns(path.name)):
        return replace(loaded, info=recognise(weights), is_recognised=True)
    info = ModelInfo.of_run(folder)
    remember(weights, info)
    return replace(loaded, info=info)
