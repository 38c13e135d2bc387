"""The files of `torch.save`, in the zip format and the one from before torch 1.6, read without running code."""

import io
import os
import struct
import sys
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor

from toughen.models.checkpoints.inert_pickle import Inert, read_pickle
from toughen.models.checkpoints.stored_tensors import Storage, is_count, storage_dtype, tensor_builders
from toughen.utils.errors import ToughenError

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_MEMBER_HEADER = struct.Struct("<4s22xHH")  # the magic, then the lengths of the name and of the extra field
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_MAX_KEY_LENGTH = 100


def read_torch_file(path: Path) -> object:
    """Return what `torch.save` wrote to `path`, without importing or calling anything that the file names.

    Tensors and parameters become plain CPU tensors, and an OrderedDict becomes a dict. Dicts, lists, tuples and
    plain values are rebuilt. Every other object, even a sparse or quantised tensor, becomes an `Inert` placeholder.

    Raises:
        ToughenError: The file is of another kind, cut short or damaged.
    """
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            head = file.read(512)
            file.seek(0)
            if head.startswith(_ZIP_MAGIC):
                return _read_zip(file, size)
            if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
                return _read_legacy(file, size)
            raise _Unsupported(_describe_other_file(head))
    except _Unsupported as error:
        problem = str(error)
    except EOFError:
        problem = "is cut short; download or save it again"
    except UnpicklingError as error:
        problem = f"is damaged ({error}); download or save it again"
    except OverflowError as error:
        problem = f"holds {error}, which could exhaust memory; save only a state dict of contiguous tensors"
    except OSError as error:
        problem = f"cannot be read ({error.strerror}); check the file and its permissions"
    raise ToughenError(f"{path} {problem}.")


class _Unsupported(Exception):
    """A file of another kind. The message continues a sentence that starts with the file's name."""


def _describe_other_file(head: bytes) -> str:
    """Return what a file that starts with `head` is, and what to do about it."""
    if not head:
        return "is empty; download or save it again"
    if _ZIP_MAGIC.startswith(head) or (b"\x80\x02\x8a\x0a" + _LEGACY_MAGIC).startswith(head):
        return "is cut short; download or save it again"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not a weight file; fetch the weights with `git lfs pull`"
    if head.lstrip().startswith(b"<"):
        return "is a web page, not a weight file; download the weights from their direct link"
    if head[257:262] == b"ustar":
        return (
            "is a tar archive; unpack it or, if it is in torch's earliest format, save it again with an old torch"
        )
    if head[8:10] == b'{"':
        return "looks like a safetensors file; give it the suffix .safetensors"
    return "is not a weight file; pass one that torch.save wrote, or a .safetensors file"


@dataclass(frozen=True)
class _StorageId:
    """How the pickle refers to a storage, whose values lie elsewhere in the file."""

    key: str
    dtype: torch.dtype
    count: int

    @property
    def byte_count(self) -> int:
        return self.count * self.dtype.itemsize


def _parse_storage_id(reference: object) -> _StorageId:
    match reference:
        case ("storage", storage_class, str(key), _device, count) if (
            is_count(count) and len(key) <= _MAX_KEY_LENGTH
        ):
            return _StorageId(key, storage_dtype(storage_class), count)
    raise UnpicklingError("a reference to a storage is malformed")


def _read_bytes(file: io.BufferedReader, count: int) -> Tensor:
    """Return the next `count` bytes in a tensor. The caller has checked `count` against the size of the file."""
    content = torch.empty(count, dtype=torch.uint8, device="cpu")
    if file.readinto(content.numpy().data) != count:
        raise EOFError
    return content


def _read_zip(file: io.BufferedReader, size: int) -> object:
    """Read the zip format: `data.pkl`, and a member `data/KEY` for each storage."""
    archive = _Archive(file, size)
    if "constants.pkl" in archive.members:
        raise _Unsupported("is a TorchScript archive, which holds code; save only the model's state_dict()")
    if "data.pkl" not in archive.members:
        raise _Unsupported("is a zip archive that torch.save did not write; unpack it and pass the weight file")
    byte_order = b"little"
    if "byteorder" in archive.members:
        byte_order = archive.read("byteorder").numpy().tobytes()
    if byte_order not in (b"little", b"big"):
        raise UnpicklingError("its byte order is unknown")
    contents: dict[str, Storage] = {}

    def load_storage(reference: object) -> Storage:
        wanted = _parse_storage_id(reference)
        if wanted.key not in contents:
            content = archive.read(f"data/{wanted.key}")
            contents[wanted.key] = Storage(content, wanted.dtype, byte_order.decode() != sys.byteorder)
        return _matching(contents[wanted.key], wanted)

    pickled = archive.read("data.pkl").numpy().tobytes()
    try:
        return read_pickle(io.BytesIO(pickled), len(pickled), tensor_builders(size), load_storage)
    except EOFError:  # the archive is whole, so nothing was cut off
        raise UnpicklingError("its pickle has no end") from None


def _matching(storage: Storage, wanted: _StorageId) -> Storage:
    """Return `storage`, after checking that it is as the pickle describes it."""
    if len(storage.content) != wanted.byte_count:
        raise UnpicklingError("a storage does not have its stated size")
    if wanted.count == 0:  # torch lets empty tensors of several dtypes share a storage
        return Storage(storage.content, wanted.dtype)
    if storage.dtype != wanted.dtype:
        raise UnpicklingError("a storage has two dtypes")
    return storage


class _Archive:
    """The members of a zip file, read straight into tensors, which spares the copy that `ZipFile.read` needs."""

    def __init__(self, file: io.BufferedReader, size: int) -> None:
        self._file = file
        self._size = size
        self._bytes_left = size
        try:
            with zipfile.ZipFile(file) as archive:
                listed = archive.infolist()
        except zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error:
            if not self._has_end_record():
                raise EOFError from None
            raise UnpicklingError("its zip directory is malformed") from None
        # All members lie in one folder, which torch names after the file.
        self.members = {member.filename.partition("/")[2]: member for member in listed}

    def read(self, name: str) -> Tensor:
        """Return the bytes of a member."""
        if name not in self.members:
            raise UnpicklingError("a storage is missing")
        member = self.members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise _Unsupported(
                "was compressed after torch.save wrote it; pass the original, or repack with `zip -0`"
            )
        self._seek_content(member)
        self._bytes_left -= member.file_size  # a total, because members can be made to overlap
        if self._bytes_left < 0 or member.file_size > self._size - self._file.tell():
            raise UnpicklingError("a member claims more bytes than the file has")
        content = _read_bytes(self._file, member.file_size)
        # The checksum is 0 after `torch.serialization.set_crc32_options(False)`.
        if member.CRC != 0 and zlib.crc32(content.numpy().data) != member.CRC:
            raise UnpicklingError("a checksum is wrong")
        return content

    def _seek_content(self, member: zipfile.ZipInfo) -> None:
        if not 0 <= member.header_offset <= self._size - _ZIP_MEMBER_HEADER.size:
            raise UnpicklingError("a member lies outside the file")
        self._file.seek(member.header_offset)
        magic, name_length, extra_length = _ZIP_MEMBER_HEADER.unpack(self._file.read(_ZIP_MEMBER_HEADER.size))
        if magic != _ZIP_MAGIC:
            raise UnpicklingError("a member is not where the zip directory says")
        self._file.seek(name_length + extra_length, os.SEEK_CUR)

    def _has_end_record(self) -> bool:
        """Return whether either of the two records that close a zip file is in its place."""
        self._file.seek(max(self._size - 42, 0))
        tail = self._file.read()
        return tail.startswith(b"PK\x06\x07") or tail[-22:].startswith(b"PK\x05\x06")


def _read_legacy(file: io.BufferedReader, size: int) -> object:
    """Read the legacy format: three header pickles, the object, the storages' keys, then the storages.

    The object is read twice. It alone gives the storages' dtypes, without which they cannot be told apart.
    """
    declared: dict[str, _StorageId] = {}

    def declare_storage(reference: object) -> Inert:
        match reference:
            case ("storage", storage_class, key, device, count, _) | ("storage", storage_class, key, device, count):
                wanted = _parse_storage_id(("storage", storage_class, key, device, count))
                declared.setdefault(wanted.key, wanted)
        return Inert("torch.Storage")

    def load_storage(reference: object) -> object:
        match reference:
            case ("module", module_class, _source_file, _source):
                return module_class
            case tuple() if len(reference) in (5, 6):
                wanted = _parse_storage_id(reference[:5])
                storage = _matching(storages[wanted.key], wanted)
                return _legacy_view(storage, *reference[5:])
        raise UnpicklingError("a reference to a storage is malformed")

    for _ in ("magic number", "format version", "system"):
        read_pickle(file, size, {}, declare_storage)
    object_start = file.tell()
    read_pickle(file, size, {}, declare_storage)
    keys = read_pickle(file, size, {}, declare_storage)
    storages = _read_legacy_storages(file, size, keys, declared)
    file.seek(object_start)
    return read_pickle(file, size, tensor_builders(size), load_storage)


def _read_legacy_storages(
    file: io.BufferedReader, size: int, keys: object, declared: dict[str, _StorageId]
) -> dict[str, Storage]:
    """Read the storages in the order of `keys`. Each is an 8-byte count and then its values, all little-endian."""
    if not (isinstance(keys, list) and len(keys) == len(declared)):
        raise UnpicklingError("its list of storages is wrong")
    storages = {}
    for key in keys:
        if not isinstance(key, str) or key not in declared or key in storages:
            raise UnpicklingError("its list of storages is wrong")
        wanted = declared[key]
        count = file.read(8)
        if len(count) < 8:
            raise EOFError
        if int.from_bytes(count, "little") != wanted.count:
            raise UnpicklingError("a storage does not have its stated size")
        if wanted.byte_count > size - file.tell():
            raise EOFError
        storages[key] = Storage(_read_bytes(file, wanted.byte_count), wanted.dtype, sys.byteorder != "little")
    return storages


def _legacy_view(storage: Storage, view: object = None) -> Storage:
    """Return the part of `storage` that `view` names. Early torch could save a slice of a storage as a storage."""
    if view is None:
        return storage
    values = storage.values(storage.dtype)
    match view:
        case (_key, start, count) if is_count(start) and is_count(count) and start + count <= len(values):
            width = storage.dtype.itemsize
            return Storage(storage.content[start * width : (start + count) * width], storage.dtype)
    raise UnpicklingError("a view reaches beyond its storage")
