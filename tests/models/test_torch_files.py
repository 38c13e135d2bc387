"""The reader of torch.save files gives back what was saved, runs nothing, and survives any bytes."""

import io
import os
import pickle
import random
import struct
import tarfile
import zipfile
from argparse import Namespace
from collections import OrderedDict, UserDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from toughen.models import read_checkpoint
from toughen.models.checkpoints.inert_pickle import Inert
from toughen.models.checkpoints.torch_files import read_torch_file
from toughen.utils.errors import ToughenError

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class Tagged(torch.Tensor):
    pass


class OwnDict(dict):
    pass


class OwnOrderedDict(OrderedDict):
    pass


class DictByArgument(dict):
    def __reduce__(self):
        return DictByArgument, (dict(self),)


class WithKeywords:
    def __getnewargs_ex__(self):
        return (), {"size": 1}


class Call:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.function = function
        self.arguments = arguments

    def __reduce__(self):
        return self.function, self.arguments


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.pt"


def saved(value, zipped=True, protocol=2):
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return buffer.getvalue()


def repacked(content, replacements, compression=zipfile.ZIP_STORED):
    """Return a zip file with some members replaced."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, replacements.get(name.partition("/")[2], old.read(name)))
    return buffer.getvalue()


def with_pickle(opcodes):
    return repacked(saved({}), {"data.pkl": b"\x80\x02" + opcodes + b"."})


def assert_same(loaded, expected):
    assert list(loaded) == list(expected)
    for key, tensor in expected.items():
        assert type(loaded[key]) is torch.Tensor
        assert loaded[key].dtype == tensor.dtype
        assert loaded[key].shape == tensor.shape
        assert loaded[key].tolist() == tensor.tolist()


def read_weights(file):
    """Return a file's tensors, but not those under `extras`, by their names in the dict that holds them."""
    checkpoint = read_checkpoint(file)
    paths = [path for path in checkpoint.tensors if not path.startswith("extras.")]
    return {path.removeprefix(checkpoint.containers[path]): checkpoint.tensors[path] for path in paths}


def assert_refused(file, content, message):
    file.write_bytes(content)
    with pytest.raises(ToughenError, match=message):
        read_weights(file)


def assorted_tensors():
    grid = torch.rand(4, 6)
    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 float8_e4m3fn uint16"
    annotated = torch.rand(2)
    annotated.note = Path("note")
    parameter = nn.Parameter(torch.rand(2))
    parameter.note = Namespace()
    return {name: (9 * grid).to(getattr(torch, name)) for name in names.split()} | {
        "grid": grid,
        "transposed": grid.T,
        "sliced": grid[1:, ::2],
        "expanded": torch.rand(1).expand(3, 4),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5),
        "conjugate": torch.rand(2, dtype=torch.complex64).conj(),
        "parameter": nn.Parameter(torch.rand(2)),
        "parameter with state": parameter,
        "annotated": annotated,
        "subclass": torch.rand(2).as_subclass(Tagged),
    }


def assorted_extras():
    loop = []
    loop.append((loop,))
    keyed = {Path("a"): 1, (1, 2): 2, frozenset([1]): 3}
    return [Namespace(lr=1), np.float64(1), np.zeros(3), {1}, deque([1]), WithKeywords(), nn.ReLU(), keyed, loop]


@both_formats
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_tensors_come_back_beside_any_extras(file, zipped, protocol):
    tensors = assorted_tensors()
    extras = [*assorted_extras(), torch.eye(2).to_sparse()]
    file.write_bytes(saved({"extras": extras, "state_dict": tensors}, zipped, protocol))
    loaded = read_weights(file)
    assert_same(loaded, tensors)
    assert loaded["transposed"].data_ptr() == loaded["grid"].data_ptr()
    assert loaded["sliced"].stride() == (6, 2)


@pytest.mark.parametrize("protocol", [2, 5])
def test_plain_values_come_back(file, protocol):
    values = {"a": [None, True, -1, 2**70, 0.5, "é", b"\xff"], 3: ((), (1, 2, 3, 4)), None: OrderedDict(b=1)}
    file.write_bytes(saved(values, protocol=protocol))
    assert read_torch_file(file) == values


@both_formats
@pytest.mark.parametrize("kind", [OrderedDict, OwnDict, OwnOrderedDict, DictByArgument, UserDict, defaultdict])
def test_dict_subclasses_give_their_tensors(file, zipped, kind):
    weights = kind()
    weights["w"] = torch.rand(3)
    container = kind()
    container["model"] = weights
    file.write_bytes(saved(container, zipped))
    assert_same(read_weights(file), weights)


@both_formats
def test_a_payload_is_not_run(file, zipped, tmp_path):
    weights = {"w": torch.rand(3)}
    file.write_bytes(saved({"net": weights, "payload": Call(os.mkdir, str(tmp_path / "ran"))}, zipped))
    assert_same(read_weights(file), weights)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [
        ("trades_mnist_smallcnn.pt", "classifier.fc3.weight", (10, 200)),
        ("resnet2b.pth", "linear1.weight", (100, 1024)),
        ("resnet20-12fca82f.th", "linear.weight", (10, 64)),
    ],
)
def test_published_checkpoints_load(real_data, name, key, shape):
    path = real_data / "checkpoints" / name
    weights = read_weights(path)
    assert weights[key].shape == shape
    content = path.read_bytes()
    for tensor in weights.values():
        assert tensor.numpy().tobytes() in content


def test_big_endian_files_are_swapped(file):
    weights = {"a": torch.rand(3), "b": torch.rand(3, dtype=torch.complex64), "c": torch.arange(3).to(torch.uint16)}
    swapped = {
        f"data/{index}": tensor.numpy().byteswap().tobytes() for index, tensor in enumerate(weights.values())
    }
    weights["view"] = weights["a"][1:]
    file.write_bytes(repacked(saved(weights), swapped | {"byteorder": b"big"}))
    assert_same(read_weights(file), weights)


def test_files_without_checksums_load(file):
    weights = {"w": torch.rand(3)}
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weights, file)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(read_weights(file), weights)


def python_2_file(view_start):
    """Return a legacy file with a CUDA tensor in a view of three values of a storage of five."""
    header = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
    view = b"U\x01vK" + bytes([view_start]) + b"K\x03\x87"
    storage = b"(U\x07storagectorch.cuda\nFloatStorage\nU\x01kU\x06cuda:0K\x05" + view + b"tQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x01K\x02\x85K\x01\x85tR"
    weights = b"\x80\x02ccollections\nOrderedDict\nq\x01]](U\x01w" + tensor + b"ea\x85R."
    return header + weights + pickle.dumps(["k"], 2) + struct.pack("<q5f", 5, 0, 1, 2, 3, 4)


def test_python_2_files_with_storage_views_load(file):
    file.write_bytes(python_2_file(view_start=2))
    assert_same(read_weights(file), {"w": torch.tensor([3.0, 4.0])})
    assert_refused(file, python_2_file(view_start=3), "view reaches beyond")


@both_formats
@pytest.mark.filterwarnings("ignore")
def test_unreadable_contents_are_named(file, zipped):
    quantised = torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint32)
    loop = {}
    loop["model"] = loop
    assert_refused(file, saved({"w": torch.eye(2).to_sparse()}, zipped), "sparse")
    assert_refused(file, saved({"w": quantised}, zipped), "quantised")
    assert_refused(file, saved({"w": torch.empty(2, device="meta")}, zipped), "meta tensors")
    assert_refused(file, saved(nn.Linear(2, 2), zipped), "whole pickled nn.Module")
    assert_refused(file, saved({"model": nn.Linear(2, 2), "epoch": 1}, zipped), "whole pickled nn.Module")
    assert_refused(file, saved(loop, zipped), "no state dict")


def test_other_kinds_of_file_are_named(file):
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    script = io.BytesIO(saved({}))
    with zipfile.ZipFile(script, "a") as archive:  # torch no longer writes TorchScript
        archive.writestr("archive/constants.pkl", pickle.dumps(()))
    arrays = io.BytesIO()
    np.savez(arrays, x=np.zeros(1))
    assert_refused(file, tar.getvalue(), "tar archive")
    assert_refused(file, script.getvalue(), "TorchScript")
    assert_refused(file, arrays.getvalue(), "torch.save did not write")
    assert_refused(file, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")
    assert_refused(file, b"\n<!DOCTYPE html>", "web page")
    assert_refused(file, b"", "is empty")
    assert_refused(file, repacked(saved({}), {}, zipfile.ZIP_DEFLATED), "compressed")


@both_formats
def test_every_truncation_is_called_cut_short(file, zipped):
    content = saved({"w": torch.rand(3)}, zipped)
    for length in range(1, len(content)):
        assert_refused(file, content[:length], "is cut short")


@both_formats
@pytest.mark.parametrize(
    ("offset", "shape", "strides", "message"),
    [
        (1, (4,), (1,), "beyond its storage"),
        (0, (5,), (1,), "beyond its storage"),
        (0, (2,), (2**61,), "beyond its storage"),
        (-1, (2,), (1,), "impossible"),
        (3, (2,), (-1,), "impossible"),
        (0, (2, 2), (1,), "impossible"),
        (0, (1,) * 65, (1,) * 65, "impossible"),
        (0, (2**40,), (0,), "expanded"),
        (0, (2**40, 0), (1, 1), "expanded"),
    ],
)
def test_false_views_are_refused(file, zipped, offset, shape, strides, message):
    rebuild, (storage, *_) = torch.rand(4).__reduce_ex__(2)
    assert_refused(file, saved({"w": Call(rebuild, storage, offset, shape, strides, False, {})}, zipped), message)


def test_false_sizes_are_called_damage(file):
    weights = {"w": torch.ones(3)}
    values = weights["w"].numpy().tobytes()
    legacy = saved(weights, zipped=False)
    assert_refused(file, legacy[:-20] + struct.pack("<q", 2**50) + values, "damaged.*stated size")
    content = saved(weights)
    assert_refused(file, repacked(content, {"data/0": values[:8]}), "damaged.*stated size")
    assert_refused(file, content.replace(values, bytes(12)), "damaged.*checksum")
    entry = content.index(b"PK\x01\x02")
    for position, message in [(entry + 24, "more bytes than the file has"), (entry + 42, "outside the file")]:
        assert_refused(file, content[:position] + struct.pack("<I", 2**31) + content[position + 4 :], message)


@pytest.mark.parametrize(
    "opcodes",
    [
        pytest.param(b"\x8e" + struct.pack("<Q", 2**60), id="length"),
        pytest.param(b"Nr\xff\xff\xff\x7f", id="memo index"),
        pytest.param(
            b"c_codecs\nencode\nq\0U\xff" + bytes(255) + b"U\6latin1\x86q\1" + b"h\0h\1R" * 9, id="copies"
        ),
    ],
)
def test_pickle_bombs_are_refused(file, opcodes):
    assert_refused(file, with_pickle(opcodes), "damaged")


@pytest.mark.parametrize(
    "key",
    [
        pytest.param(b")" + b"\x85" * 200_000, id="deep"),
        pytest.param(b")" + b"q\0h\0\x86" * 100, id="billion laughs"),
        pytest.param(b"\x82\x01)R", id="extension code"),
        pytest.param(b"ctorch._utils\n_rebuild_tensor_v2\n}U\x08__code__Nsb", id="BUILD on a builder"),
    ],
)
def test_hostile_keys_are_inert(file, key):
    file.write_bytes(with_pickle(b"}" + key + b"Ns"))
    assert [type(loaded) for loaded in read_torch_file(file)] == [Inert]


def mutated(content, source):
    content = bytearray(content)
    for _ in range(source.choice([1, 1, 2, 5])):
        start = source.randrange(len(content))
        other = source.randrange(len(content))
        patch = source.choice([source.randbytes(1), b"\0", b"\xff" * 4, content[other : other + 8], b""])
        replaced = source.choice([len(patch), len(patch), 1])
        content[start : start + replaced] = patch
    return bytes(content)


def fuzz(file, seed, rounds):
    """Read mutated files, and return how many gave tensors. Only a ToughenError is caught."""
    source = random.Random(seed)
    tensors = dict(source.sample(list(assorted_tensors().items()), 4))
    checkpoint = {"state_dict": tensors, "extra": source.choice(assorted_extras())}
    protocol = source.choice([2, 4, 5])
    zipped = saved(checkpoint, True, protocol)
    legacy = saved(checkpoint, False, protocol)
    with zipfile.ZipFile(io.BytesIO(zipped)) as archive:
        pickled = archive.read("archive/data.pkl")
    loaded = 0
    for _ in range(rounds):
        # Repacking mends the checksum, which would otherwise shield the pickle.
        behind_checksum = repacked(zipped, {"data.pkl": mutated(pickled, source)})
        whole_files = [mutated(content, source) for content in (zipped, legacy, python_2_file(2))]
        for content in [behind_checksum, *whole_files]:
            file.write_bytes(content)
            try:
                weights = read_weights(file)
            except ToughenError:
                continue
            for tensor in weights.values():
                tensor.clone()
            loaded += 1
    return loaded


def test_mutated_files_give_tensors_or_a_sentence(file):
    assert sum(fuzz(file, seed, rounds=50) for seed in range(6)) > 0
