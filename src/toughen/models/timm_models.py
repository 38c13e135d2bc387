"""timm's networks: `timm:NAME`, `timm:hf-hub:OWNER/NAME` and `timm:local-dir:FOLDER`."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from toughen.data import ImageFormat, Resize, require_usable_sides
from toughen.models.hub_files import CONFIG_FILE, as_folder, read_config
from toughen.models.named_network import LibraryNetwork, ModelCard
from toughen.utils.errors import ToughenError, brief, unknown

TIMM_PREFIX = "timm:"
TIMM_HUB_PREFIX = "timm:hf-hub:"
TIMM_FOLDER_PREFIX = "timm:local-dir:"


def is_timm_config(config: Mapping[str, Any]) -> bool:
    """Return whether timm has written this config.json. That of transformers has `architectures`."""
    return "architecture" in config


class TimmModel(LibraryNetwork):
    """A network of timm."""

    library = "timm"

    @cached_property
    def config_files(self) -> Mapping[str, Any] | None:
        source = self._timm_name.partition(":")[2]
        if self.stored_files is not None or not source:
            return self.stored_files
        config = read_config(str(self.folder or source))
        if not is_timm_config(config):
            raise ToughenError(f"{source} is not a model of timm; name it as hf:{source}.")
        return {CONFIG_FILE: config}

    @cached_property
    def card(self) -> ModelCard:
        config = self._config
        timm = self.import_library()
        try:
            data = timm.data.resolve_data_config(pretrained_cfg=config)
            resize = Resize.from_dict({key: data[key] for key in ("crop_mode", "crop_pct", "interpolation")})
        except (ValueError, TypeError) as error:
            raise ToughenError(
                f"The preprocessing of {self.name} cannot be used ({brief(error)}); mend its {CONFIG_FILE}."
            ) from None
        require_usable_sides(data["input_size"][1:], self.name)
        if resize.crop_mode == "border":
            resize = resize._replace(fill=tuple(round(255 * value) for value in data["mean"]))
        image_format = ImageFormat(*data["input_size"])._replace(resize=resize)
        classes = self._config.get("num_classes", 0)
        return ModelCard(image_format, tuple(data["mean"]), tuple(data["std"]), classes, self._class_names(classes))

    @property
    def folder(self) -> Path | None:
        kind, _, source = self._timm_name.partition(":")
        return Path(source).expanduser().resolve() if kind == "local-dir" else None

    def library_head(self) -> list[str]:
        layers = self._config.get("classifier") or ()
        return [layers] if isinstance(layers, str) else list(layers)

    def create(self, shape: Sequence[int], classes: int | None, pretrained: bool) -> nn.Module:
        channels, height, width = shape
        timm = self.import_library()
        if pretrained and not (self.config_files or timm.get_pretrained_cfg(self._timm_name).has_weights):
            raise ToughenError(
                f"{self.name} has no pretrained weights; choose another, or add --set pretrained=false."
            )
        if classes is None and self.card.classes == 0:
            raise ToughenError(f"{self.name} has no classification head; train one with `toughen train` first.")
        options: dict[str, Any] = {"in_chans": channels, "num_classes": classes}
        if self._config.get("fixed_input_size") and (height, width) != self.card.image_format.shape[1:]:
            options["img_size"] = (height, width)  # timm then resamples the position embedding
        try:
            if pretrained or self.config_files is None:
                network: nn.Module = timm.create_model(self._timm_name, pretrained=pretrained, **options)
            else:
                with as_folder(self.config_files) as folder:
                    network = timm.create_model(f"local-dir:{folder}", **options)
        except Exception as error:
            fix = "check the connection, or pass a file as --weights" if pretrained else "try another --image-size"
            raise ToughenError(
                f"{self.name} could not be built at {height}x{width} ({brief(error)}); {fix}."
            ) from error

        patch = getattr(getattr(network, "patch_embed", None), "patch_size", None)
        if isinstance(patch, tuple) and (height % patch[0] or width % patch[1]):
            raise ToughenError(
                f"{self.name} would ignore the edge of {height}x{width} images; "
                f"set --image-size to a multiple of {patch[0]}."
            )
        return network

    def save_folder(self, network: Any, card: ModelCard, folder: Path) -> None:
        resize = card.image_format.resize
        # Those of the weights that training began from would be kept beside the new ones.
        network.pretrained_cfg = {
            key: value for key, value in network.pretrained_cfg.items() if not key.startswith("label_")
        }
        data_config = {
            "input_size": card.image_format.shape,
            "crop_mode": resize.crop_mode,
            "crop_pct": resize.crop_pct,
            "interpolation": resize.interpolation,
            "mean": card.mean,
            "std": card.std,
        }
        self.import_library().models.save_for_hf(
            network,
            folder,
            model_config={"label_names": card.class_names},
            safe_serialization=True,
            data_config=data_config,
        )

    @property
    def _timm_name(self) -> str:
        return self.name[len(TIMM_PREFIX) :]

    @cached_property
    def _config(self) -> Mapping[str, Any]:
        """What timm calls the `pretrained_cfg`. For a plain name only its registry is asked, offline."""
        if self.config_files is not None:
            config = self.config_files[CONFIG_FILE]
            return dict(config.get("pretrained_cfg", {}) | config)
        timm = self.import_library()
        is_tagged = "." in self._timm_name
        known = timm.list_models(pretrained=True, include_tags=True) if is_tagged else timm.list_models()
        registered = timm.get_pretrained_cfg(self._timm_name) if self._timm_name in known else None
        if registered:
            return dict(registered.to_dict())
        listed = [TIMM_PREFIX + known_name for known_name in known]
        if "/" in self._timm_name:
            raise ToughenError(f"Unknown model {self.name!r}; on the Hub it is {TIMM_HUB_PREFIX}{self._timm_name}.")
        if get_close_matches(self.name.lower(), listed):
            raise unknown("model", self.name, listed)
        raise ToughenError(
            f"Unknown model {self.name!r}; timm.list_pretrained() has the names, such as resnet18.a1_in1k."
        )

    def _class_names(self, classes: int) -> tuple[str, ...] | None:
        """Return the names in the config, or else ImageNet's, as timm's own inference script does."""
        names = self._config.get("label_names") or self._config.get("labels")
        if isinstance(names, Mapping):
            names = [names.get(str(label), label) for label in range(classes)]
        if names:
            return tuple(map(str, names)) if len(names) == classes else None
        data = self.import_library().data
        subset = data.infer_imagenet_subset({"num_classes": classes})
        return tuple(data.ImageNetInfo(subset).label_descriptions()) if subset else None
