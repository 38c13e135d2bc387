"""Weight files with what their formats lack: a checksum for safetensors, and metadata for `torch.save`."""

import hashlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from toughen.utils.errors import ToughenError

_CHECKSUM_KEY = "toughen_sha256"
_MOST_METADATA_BYTES = 32 << 20


def checksum(weights: Mapping[str, Tensor]) -> str:
    """Return a hash of the tensors' names, types, shapes and values."""
    content = hashlib.sha256()
    for name in sorted(weights):
        tensor = weights[name].detach().cpu()
        content.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.numel() > 0:
            content.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return content.hexdigest()


def to_safetensors(weights: dict[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """Return the content of a file that holds `weights`, `metadata` and the checksum."""
    return save(weights, {"format": "pt", **metadata, _CHECKSUM_KEY: checksum(weights)})


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors and metadata. If it has a checksum, they must match it."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != checksum(weights):
        raise ToughenError(
            f"{path} is damaged, as its weights do not match their checksum; restore it from a copy."
        )
    return weights, metadata


def add_to_torch_file(file: BinaryIO, key: str, text: str) -> None:
    """Add a record to the zip archive that `torch.save` has written. `torch.load` ignores it."""
    with zipfile.ZipFile(file, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        archive.writestr(zipfile.ZipInfo(f"{root}/{key}"), text)


def read_from_torch_file(path: Path, key: str) -> str | None:
    """Return the record that `add_to_torch_file` has added, or None if the file has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                if record.filename.partition("/")[2] == key and record.file_size <= _MOST_METADATA_BYTES:
                    return archive.read(record).decode(errors="replace")
    except OSError, zipfile.BadZipFile:
        pass
    return None
