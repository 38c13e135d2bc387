"""What an exported folder holds beside its library's files, and how a model is named where others see it."""

from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from torch import nn

from toughen.models.hub_files import CONFIG_FILE
from toughen.models.info import ModelInfo
from toughen.models.named_network import LibraryNetwork
from toughen.models.recognition import recognise_key
from toughen.models.timm_models import TIMM_FOLDER_PREFIX, TIMM_PREFIX, TimmModel
from toughen.models.transformers_models import TRANSFORMERS_PREFIX, TransformersModel
from toughen.utils.atomic_io import reading

METADATA_FILE = "toughen.json"


def with_export_metadata(info: ModelInfo, folder: Path | None) -> ModelInfo:
    """Add the threat and the warnings of an exported folder, and what its run has seen if that is still here."""
    if folder is None or not (folder / METADATA_FILE).is_file():
        return info
    with reading(folder / METADATA_FILE):
        exported = ModelInfo.of_export((folder / METADATA_FILE).read_bytes(), folder)
    run = recognise_key(exported.weights_key or "") or exported
    return replace(
        info,
        exported_threat=exported.threat,
        exported_method=exported.exported_method,
        record=run.record,
        history=exported.history,
    )


def library_of(module: nn.Module) -> LibraryNetwork | None:
    """Return what can save the user's own module as a folder, if it is a model of transformers or timm."""
    if hasattr(module, "save_pretrained") and hasattr(module, "config"):
        config: Any = module.config
        return TransformersModel(TRANSFORMERS_PREFIX + type(module).__name__, {CONFIG_FILE: config.to_dict()})
    if hasattr(module, "pretrained_cfg"):
        return TimmModel(TIMM_PREFIX + type(module).__name__)
    return None


def model_label(name: str) -> str:
    """Return a model's name without the folders above it, which differ from machine to machine."""
    if name.startswith((TIMM_FOLDER_PREFIX, TRANSFORMERS_PREFIX + "/")):
        return PurePath(name.rpartition(":")[2]).name
    if name.lower().startswith((TIMM_PREFIX, TRANSFORMERS_PREFIX)):
        return name
    return PurePath(name).name or name
