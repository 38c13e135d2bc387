"""Image classifiers of transformers: `hf:OWNER/NAME`, or a folder that `save_pretrained` has written."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toughen.data import ImageFormat
from toughen.models.hub_files import CONFIG_FILE, as_folder, read_config, read_json, split_revision
from toughen.models.image_processors import Processing, processor_config, read_processor
from toughen.models.named_network import LibraryNetwork, ModelCard
from toughen.utils.errors import ToughenError, brief

TRANSFORMERS_PREFIX = "hf:"

_PROCESSOR_FILE = "preprocessor_config.json"
_USUAL_IMAGE_SIZE = (224, 224)
# Each of these can name code on the Hub, which transformers would then fetch and run.
_KEYS_THAT_NAME_CODE = ("auto_map", "custom_pipelines", "_implementation", "_implementation_internal")
# Nothing in these is learned, and some releases of transformers have saved them.
_DERIVED_BUFFERS = ("_index", "_ids", "_idxs", "_coords_table", "num_batches_tracked")


class ReverseChannels(nn.Module):
    """From RGB to BGR."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flip(1)


class Logits(nn.Module):
    """Take the logits out of the object that a model of transformers returns."""

    def forward(self, output: Any) -> Tensor:
        logits: Tensor = output[0]
        return logits


class TransformersModel(LibraryNetwork):
    """A network of transformers. Only architectures that the library itself holds are built."""

    library = "transformers"

    @cached_property
    def config_files(self) -> Mapping[str, Any]:
        files = self.stored_files
        if files is None:
            files = {CONFIG_FILE: read_config(self._source)}
            processor = read_json(self._source, _PROCESSOR_FILE)
            if processor is None:
                processor = (read_json(self._source, "processor_config.json") or {}).get("image_processor")
            if processor is not None:
                files[_PROCESSOR_FILE] = processor
        return dict(_without_code(files))

    @cached_property
    def card(self) -> ModelCard:
        config = self._new_config()
        names = tuple(str(config.id2label.get(label, label)) for label in range(config.num_labels))
        if config.architectures and not any("Classification" in name for name in config.architectures):
            names = ()
        is_unnamed = all(name == f"LABEL_{label}" for label, name in enumerate(names))
        class_names = None if is_unnamed or len(names) < 2 else names
        if self._processing is not None:
            image_format, mean, std, _ = self._processing
            return ModelCard(image_format, mean, std, len(names), class_names)
        size = _image_size(config)
        image_format = ImageFormat(_channels(config), *(size or _USUAL_IMAGE_SIZE))
        return ModelCard(image_format, None, None, len(names), class_names, knows_size=size is not None)

    @property
    def folder(self) -> Path | None:
        return Path(self._source) if Path(self._source).is_absolute() else None

    def library_head(self) -> list[str]:
        return self._head

    def create(self, shape: Sequence[int], classes: int | None, pretrained: bool) -> nn.Module:
        channels, height, width = shape
        config = self._config_for(shape, classes)
        if channels != _channels(config):
            raise ToughenError(f"{self.name} takes images of {_channels(config)} channels; pass data like that.")
        published = self._load_published(needs_head=classes is None) if pretrained else None
        if published is not None and classes is None and _image_size(config) == _image_size(published.config):
            return published
        with self._explaining(f"could not be built at {height}x{width}", "drop or change --image-size"):
            network = self._from_config(config)
        if published is not None:
            self._copy_weights(published, network, (height, width), keeps_head=classes is None)
        return network

    def with_present_names(self, weights: dict[str, Tensor], shape: Sequence[int]) -> dict[str, Tensor]:
        # transformers renames layers from release to release, and `save_pretrained` writes the oldest names.
        head = weights.get(f"{self._head[0]}.weight")
        if head is None or head.dim() == 0:
            return weights
        config = self._config_for(shape, len(head))
        with torch.device("meta"):
            blank: Any = self._from_config(config)
        if weights.keys() == blank.state_dict().keys():
            return weights
        with suppress(RuntimeError), self._quietly():  # loading then says how they do not fit
            network, report = type(blank).from_pretrained(
                None, config=config, state_dict=dict(weights), dtype=torch.float32, output_loading_info=True
            )
            if not (report["missing_keys"] or report["unexpected_keys"]):
                return dict(network.state_dict())
        return weights

    def save_folder(self, network: Any, card: ModelCard, folder: Path) -> None:
        if card.class_names is not None and network.config.num_labels > 1:
            network.config.id2label = dict(enumerate(card.class_names))
            network.config.label2id = {name: label for label, name in enumerate(card.class_names)}
        with self._quietly():
            network.save_pretrained(folder)
        reverses_channels = self._processing is not None and self._processing.reverses_channels
        processing = Processing(card.image_format, card.mean or (0.0,), card.std or (1.0,), reverses_channels)
        processor = processor_config(processing)
        if self._processing is not None and processor == processor_config(self._processing):
            processor = self.config_files[_PROCESSOR_FILE]
        (folder / _PROCESSOR_FILE).write_text(json.dumps(processor, indent=2) + "\n", encoding="utf-8")

    def _stages(self, network: nn.Module) -> OrderedDict[str, nn.Module]:
        stages: OrderedDict[str, nn.Module] = OrderedDict()
        if self._processing is not None and self._processing.reverses_channels:
            stages["reverse_channels"] = ReverseChannels()
        stages["network"] = network
        stages["logits"] = Logits()
        return stages

    @property
    def _source(self) -> str:
        return self.name[len(TRANSFORMERS_PREFIX) :]

    @cached_property
    def _processing(self) -> Processing | None:
        if _PROCESSOR_FILE not in self.config_files:
            return None
        channels = _channels(self._new_config())
        with (
            as_folder(self.config_files) as folder,
            self._explaining("has an image processor that cannot be used", f"mend its {_PROCESSOR_FILE}"),
        ):
            processor = self.import_library().AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            return read_processor(processor, channels, self.name)

    @cached_property
    def _head(self) -> list[str]:
        """The layers whose shape follows the number of classes."""
        states = []
        for classes in (2, 3):
            config = self._new_config()
            config.num_labels = classes
            with torch.device("meta"):
                states.append(self._from_config(config).state_dict())
        changed = [key for key, tensor in states[0].items() if tensor.shape != states[1][key].shape]
        return list(dict.fromkeys(key.rpartition(".")[0] for key in changed))

    def _new_config(self) -> Any:
        transformers = self.import_library()
        stored = self.config_files[CONFIG_FILE]
        model_type = stored.get("model_type")
        if not isinstance(model_type, str):
            raise ToughenError(
                f"The {CONFIG_FILE} of {self._source} has no model_type, so it is not of transformers or timm; "
                "name the model's architecture, and pass its weight file as --weights."
            )
        if model_type not in transformers.CONFIG_MAPPING:
            raise ToughenError(
                f"transformers does not know the architecture {model_type!r} of {self.name}, and toughen runs no "
                "code that comes with a model; upgrade transformers, or build the model in a file.py:factory."
            )
        if "quantization_config" in stored:
            raise ToughenError(f"{self.name} is quantised, so it has no gradients; name the floating-point model.")
        with as_folder(self.config_files) as folder, self._explaining("cannot be read", f"mend its {CONFIG_FILE}"):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise ToughenError(f"{self.name} is a {model_type} model, not an image classifier; name one of those.")
        config.name_or_path = ""
        return config

    def _config_for(self, shape: Sequence[int], classes: int | None) -> Any:
        _, height, width = shape
        config = self._new_config()
        if (height, width) != self.card.image_format.shape[1:] and _image_size(config) is not None:
            _vision_config(config).image_size = height if height == width else (height, width)
        if classes is not None and classes != config.num_labels:
            config.num_labels = classes
        return config

    def _from_config(self, config: Any) -> nn.Module:
        factory = self.import_library().AutoModelForImageClassification
        network: nn.Module = factory.from_config(config, dtype=torch.float32, trust_remote_code=False)
        return network

    def _load_published(self, needs_head: bool) -> nn.Module:
        """Return the model with its weights. transformers would make up missing ones, and drop extra ones."""
        source, revision = split_revision(self._source)
        factory = self.import_library().AutoModelForImageClassification
        with self._explaining("cannot be loaded", "check its weight files and the connection"):
            published, report = factory.from_pretrained(
                source,
                revision=revision,
                config=self._new_config(),
                dtype=torch.float32,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
            )
        network: nn.Module = published
        missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
        in_head = [key for key in missing if key.rpartition(".")[0] in self._head]
        if in_head and needs_head:
            raise ToughenError(f"{self.name} has no classification head; train one with `toughen train` first.")
        # A backbone also lacks what lies between it and the head, such as a last normalisation.
        if missing and (not in_head or len(missing) > len(network.state_dict()) / 2):
            raise ToughenError(
                f"The weights of {self.name} lack {missing[0]} ({len(missing)} in all); save it again."
            )
        # Such as the layers or the normaliser of a subclass, without which this would be another model.
        left_over = sorted(key for key in report["unexpected_keys"] if not key.endswith(_DERIVED_BUFFERS))
        if left_over and needs_head:
            raise ToughenError(
                f"The weights of {self.name} hold {left_over[0]} ({len(left_over)} in all), which its "
                f"{type(network).__name__} lacks; mend its {CONFIG_FILE}, or build the model in a file.py:factory."
            )
        return network

    @torch.no_grad()
    def _copy_weights(
        self, published: nn.Module, network: nn.Module, size: Sequence[int], keeps_head: bool
    ) -> None:
        """Load the published weights into a network for another image size or with another head."""
        weights = published.state_dict()
        for key, fresh in network.state_dict().items():
            layer_name, _, name = key.rpartition(".")
            layer: Any = published.get_submodule(layer_name)
            if layer_name in self._head and not keeps_head:
                weights[key] = fresh
            elif weights[key].shape != fresh.shape:
                if name != "position_embeddings" or not hasattr(layer, "interpolate_pos_encoding"):
                    raise ToughenError(
                        f"The weights of {self.name} fit only its own image size; drop --image-size."
                    )
                weights[key] = layer.interpolate_pos_encoding(fresh, *size)
        network.load_state_dict(weights)

    @contextmanager
    def _explaining(self, problem: str, fix: str) -> Iterator[None]:
        """Turn whatever the library raises into a sentence."""
        try:
            with self._quietly():
                yield
        except ToughenError:
            raise
        except Exception as error:
            raise ToughenError(f"{self.name} {problem} ({brief(error)}); {fix}.") from error

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """Hold back the library's progress bars, and its reports on what is checked here."""
        logging = self.import_library().utils.logging
        verbosity = logging.get_verbosity()
        hook = logging.set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            logging.set_tqdm_hook(hook)


def _without_code(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    kept_keys = [key for key in value if not str(key).endswith(_KEYS_THAT_NAME_CODE)]
    return {key: _without_code(value[key]) for key in kept_keys}


def _vision_config(config: Any) -> Any:
    """Return the part of a config that is about images. CLIP's has a part for text too."""
    return getattr(config, "vision_config", config)


def _channels(config: Any) -> int:
    return int(getattr(_vision_config(config), "num_channels", 3))


def _image_size(config: Any) -> tuple[int, int] | None:
    size = getattr(_vision_config(config), "image_size", None)
    if size is None:
        return None
    return (size, size) if isinstance(size, int) else (size[0], size[1])
