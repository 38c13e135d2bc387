"""The archive of `torch.export.save`, read as data.

`torch.export.load` cannot be given someone else's file: it unpickles weights, constants and sample inputs,
evaluates the text of each symbolic size, keeps guards as source code, calls any function of torch that the file
names, and loads any compiled library in it. So the graph's JSON and the tensors' bytes are read here.
"""

import json
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toughen.models.checkpoints import read_torch_file
from toughen.models.info import METADATA_KEY
from toughen.utils.errors import ToughenError

# The numbers of torch's schema.
DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    10: torch.complex64,
    11: torch.complex128,
    12: torch.bool,
    13: torch.bfloat16,
}
_SCHEMA_VERSION = 8
_MOST_UNPACKED_BYTES = 1 << 30  # more than the file has
_EARLY_PROGRAM = "serialized_exported_program.json"  # up to torch 2.7


@dataclass(frozen=True)
class Archive:
    """The content of a .pt2 file."""

    program: dict[str, Any]
    tensors: dict[str, Tensor]  # the parameters, buffers and constants, by name
    metadata: bytes | None  # that of toughen's exports


def read_archive(path: Path) -> Archive:
    """Read a .pt2 file. Its tensors come to the CPU, wherever they were saved."""
    with zipfile.ZipFile(path) as archive:
        if archive.infolist()[0].header_offset > 0:  # the directory is that of an archive inside this one
            raise zipfile.BadZipFile("it is cut short")
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size + _MOST_UNPACKED_BYTES:
            raise ToughenError(f"{path} unpacks to over 1 GiB more than its size; pass the file that torch wrote.")
        if _EARLY_PROGRAM in archive.namelist():
            root = zipfile.Path(archive)
            program = root / _EARLY_PROGRAM
            tensors = _pickled(root / "serialized_state_dict.pt") | _pickled(root / "serialized_constants.pt")
            metadata = root / "extra_files" / METADATA_KEY
        else:
            root = next(zipfile.Path(archive).iterdir())
            program = root / "models" / "model.json"
            if not program.exists():
                raise ToughenError(f"{path} {_why_no_program(root)}.")
            tensors = _tensors(root / "data", "weights", path) | _tensors(root / "data", "constants", path)
            metadata = root / "extra" / METADATA_KEY
        content = Archive(
            json.loads(program.read_bytes()), tensors, metadata.read_bytes() if metadata.exists() else None
        )
    if content.program["schema_version"]["major"] != _SCHEMA_VERSION:
        raise ToughenError(f"{path} is from a torch with another file format; export it again with this torch.")
    return content


def _why_no_program(root: zipfile.Path) -> str:
    if (root / "data" / "aotinductor").exists():
        return "holds compiled code of AOTInductor, which toughen does not run; use torch.export.save"
    if (root / "data.pkl").exists():
        return "was written by torch.save; rename it to .pt, name its architecture, and pass the file as --weights"
    return "holds no exported program; save one with torch.export.save"


def _tensors(data: zipfile.Path, kind: str, path: Path) -> dict[str, Tensor]:
    """Return the "weights" or the "constants" of an archive."""
    folder = data / kind
    if (folder / "model.pt").exists():  # torch 2.8
        return _pickled(folder / "model.pt")
    storages: dict[str, Tensor] = {}
    tensors = {}
    for name, payload in json.loads((folder / f"model_{kind}_config.json").read_bytes())["config"].items():
        if payload["use_pickle"]:
            raise ToughenError(
                f"{path} holds {name} as a pickled object, and loading that could run code; export a model that "
                "has only plain tensors."
            )
        member = payload["path_name"]
        if member not in storages:
            storages[member] = _as_tensor((folder / member).read_bytes())
        tensors[name] = _view(storages[member], payload["tensor_meta"])
    return tensors


def _as_tensor(content: bytes) -> Tensor:
    if not content:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _view(storage: Tensor, meta: dict[str, Any]) -> Tensor:
    """Return the tensor that `meta` describes. torch checks that it lies inside the storage."""
    sizes = [size["as_int"] for size in meta["sizes"]]
    dtype = DTYPES[meta["dtype"]]
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    strides = [stride["as_int"] for stride in meta["strides"]]
    return storage.view(dtype).as_strided(sizes, strides, meta["storage_offset"]["as_int"])


def _pickled(member: zipfile.Path) -> dict[str, Tensor]:
    """Return the tensors in a member that `torch.save` wrote, without running its code."""
    content = member.read_bytes()
    if not content:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, member.name)
        file.write_bytes(content)
        stored: Any = read_torch_file(file)
    return {name: value for name, value in stored.items() if isinstance(value, Tensor)}
