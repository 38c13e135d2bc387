"""Data in the layouts in which contests, papers and the Hugging Face Hub publish it."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import png, read_split, write_images
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from toughen import ToughenError
from toughen.data import open_source, source_name

X = torch.randint(256, (12, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
NAMES = ["cat", "dog", "fox", "cat", "dog", "fox"]
Y = np.arange(12) % 3


def put(root, pattern, images=X[:6]):
    """Write the images to `pattern`, in which {n} counts from 1 and {label} is the class."""
    for number, image in enumerate(images):
        file = root / pattern.format(n=number + 1, label=NAMES[number % 6])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(png(image))


def table(file, header, row):
    lines = [row.format(n=number + 1, label=label, y=Y[number] + 1) for number, label in enumerate(NAMES)]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join([header, *lines]), encoding="utf-8")


def assert_reads(source, images=X[:6], split="train"):
    found = read_split(source, split)
    assert torch.equal(found.images, images)
    assert [found.class_names[label] for label in found.labels] == NAMES


@pytest.mark.parametrize(
    ("files", "header", "row"),
    [
        ("train/{n}.png", "filename,label", "{n}.png,{label}"),
        ("train/{n}.png", "id,label", "{n},{label}"),
        ("images/{n}.png", "ImageId,URL,TrueLabel,TargetClass", "{n},http://x.invalid/a{n}.jpg,{label},cat"),
        ("images/{n}.png", "id,target,true_label", "{n},cat,{label}"),
        ("images/{n}.png", "Meine Tiere\n\nnummer;tier", "{n};{label}"),
        ("images/{n}.png", "", "{n}\t{label}"),
        ("images/{n}.png", ",id_code,diagnosis", "1{n},{n},{label}"),
        ("images/000{n}.PNG", "breed,id", "{label},{n}.0"),
        ("{n}.png", "id,label", "{n},{label}"),
        ("images/IMG_{n}.png", "id,photo,species", "{y},img_{n}.jpg,{label}"),
        ("set_images_part_{n}/a{n}.png", "image_id,dx", "a{n},{label}"),
        ("images/{label}/{n}.png", "path,label", "{label}/{n}.png,{label}"),
        ("train/train/{n}.png", "id,label", "{n}.png,{label}"),
        ("img/{n}.png", "path,label", "/elsewhere/data/img/{n}.png,{label}"),
    ],
)
def test_a_table_finds_its_images(tmp_path, files, header, row):
    root = tmp_path / "data"
    put(root, files)
    table(root / "labels.csv", header, row)
    (root / "sample_submission.csv").write_text("id,label\n1,cat")
    (root / "classes.csv").write_text("word,plural\ncat,cats")
    for source in (root / "labels.csv", root, tmp_path):
        assert_reads(source)


def test_numbered_classes_are_not_taken_for_ids(tmp_path):
    put(tmp_path, "images/{n}.png")
    table(tmp_path / "list.txt", "", "{y} {n}")
    found = read_split(tmp_path / "list.txt", "train")
    assert torch.equal(found.images, X[:6])
    assert found.labels.tolist() == Y[:6].tolist()


def test_ids_that_start_anew_in_each_split(tmp_path, notices):
    put(tmp_path, "train/{n}.png")
    put(tmp_path, "test/{n}.png", X[6:])
    table(tmp_path / "trainLabels.csv", "id,label", "{n},{label}")
    table(tmp_path / "test.csv", "id", "{n}")
    assert_reads(tmp_path / "trainLabels.csv")
    assert list(open_source(tmp_path).splits) == ["train"]
    assert "test.csv has no labels" in notices()[-1]
    table(tmp_path / "test.csv", "id,label", "{n},{label}")
    assert_reads(tmp_path, X[6:], "test")

    (tmp_path / "train/6.png").unlink()
    with pytest.raises(ToughenError, match=r"Line 7 .* names 6, which is not a file"):
        open_source(tmp_path)


def test_folders_give_the_splits_of_a_table_that_has_none(tmp_path):
    put(tmp_path, "train/a{n}.png")
    put(tmp_path, "test/b{n}.png", X[6:])
    rows = [f"{letter}{number + 1},{label}" for letter in "ab" for number, label in enumerate(NAMES)]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    assert_reads(tmp_path, X[6:], "test")


def test_what_is_ambiguous_names_the_flag_that_settles_it(tmp_path):
    put(tmp_path, "left/{n}.png")
    put(tmp_path, "right/{n}.png", X[6:])
    file = tmp_path / "all.csv"
    table(file, "first,second,age,kind", "{n}.png,{y}.png,4{n},{label}")
    chosen = str(file)
    for flag, value in (("image-column", "first"), ("label-column", "kind"), ("image-folder", "left")):
        with pytest.raises(ToughenError, match=f"--{flag} {value}"):
            open_source(chosen)
        chosen += f"#{flag}={value}"
    assert_reads(chosen)
    assert_reads(source_name(f"{chosen}#image-folder={tmp_path / 'right'}"), X[6:])
    with pytest.raises(ToughenError, match="no column called sort; give --label-column one of first, second"):
        open_source(f"{chosen}#label-column=sort")
    assert open_source(f"{file}#image-column=first#image-folder=left", known_classes=NAMES).splits

    (tmp_path / "left/6.png").unlink()  # the other folder must not stand in
    with pytest.raises(ToughenError, match="--image-folder"):
        open_source(f"{file}#image-column=first#label-column=kind")


@pytest.mark.parametrize("header", ["", "nummer,tier", "id,tier"])
def test_a_first_row_without_its_image_is_not_taken_for_a_title(tmp_path, header):
    put(tmp_path, "images/{n}.png")
    (tmp_path / "images/1.png").unlink()
    table(tmp_path / "labels.csv", header, "{n},{label}")
    with pytest.raises(ToughenError, match="names 1, which is not a file"):
        open_source(tmp_path)


@pytest.mark.parametrize(("row", "gap"), [("1,", "label"), ("1.png,", "label"), (",cat", "file")])
def test_a_first_row_with_a_gap_is_not_taken_for_a_title(tmp_path, row, gap):
    put(tmp_path, "images/{n}.png")
    table(tmp_path / "labels.csv", f"nummer,tier\n{row}", "{n}.png,{label}" if "png" in row else "{n},{label}")
    with pytest.raises(ToughenError, match=f"Line 2 .* has no {gap}"):
        open_source(tmp_path)


def test_a_column_for_each_class(tmp_path):
    put(tmp_path, "images/{n}.png")
    rows = [",".join(map(str, [number + 1, *np.eye(3)[Y[number]]])) for number in range(6)]
    (tmp_path / "truth.csv").write_text("\n".join(["image,cat,dog,fox", *rows]))
    assert_reads(tmp_path)
    (tmp_path / "truth.csv").write_text("\n".join(["image,MEL,NV,BCC", *rows]))
    assert read_split(tmp_path, "train").class_names == ("MEL", "NV", "BCC")
    (tmp_path / "truth.csv").write_text("\n".join(["image,cat,dog,fox", *rows[1:], "1,1e+00,1.00e+00,0"]))
    with pytest.raises(ToughenError, match=r"Line 7 .* just one class"):
        open_source(tmp_path)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_the_hubs_image_folders(tmp_path, kind):
    records = [{"file_name": f"{n + 1}.png", "kind": label, "boxes": [n]} for n, label in enumerate(NAMES)]
    for split, images in (("train", X[:6]), ("validation", X[6:])):
        put(tmp_path / "data" / split, "{n}.png", images)
        file = tmp_path / "data" / split / f"metadata.{kind}"
        if kind == "csv":
            table(file, "file_name,kind", "{n}.png,{label}")
        elif kind == "jsonl":
            file.write_text("\n".join(map(json.dumps, records)) + "\n")
        else:
            pq.write_table(pa.Table.from_pylist(records), file)
    (tmp_path / "README.md").touch()
    assert_reads(tmp_path)
    assert_reads(tmp_path, X[6:], "test")
    assert_reads(file, X[6:])


def test_the_hubs_metadata_wins_over_subfolders_that_are_no_classes(tmp_path):
    put(tmp_path / "train", "000/{n}.png")
    put(tmp_path / "train", "001/{n}.png", X[6:])
    rows = [f"00{shard}/{number + 1}.png,{label}" for shard in (0, 1) for number, label in enumerate(NAMES)]
    (tmp_path / "train/metadata.csv").write_text("\n".join(["file_name,label", *rows]))
    found = read_split(tmp_path, "train")
    assert [found.class_names[label] for label in found.labels] == 2 * NAMES


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_no_other_column_stands_in_for_lists_of_labels(tmp_path, kind):
    put(tmp_path, "{n}.png")
    records = [{"file_name": f"{n + 1}.png", "labels": ["pet", "tame"], "site": NAMES[n]} for n in range(6)]
    file = tmp_path / f"metadata.{kind}"
    if kind == "jsonl":
        file.write_text("\n".join(map(json.dumps, records)))
    else:
        pq.write_table(pa.Table.from_pylist(records), file)
    with pytest.raises(ToughenError, match=r"column labels .* holds lists"):
        open_source(tmp_path)
    assert_reads(f"{tmp_path}#label-column=site")


@pytest.mark.parametrize(("header", "column"), [("Usage,id,label", "Usage"), ("note,path,label", "path")])
def test_splits_that_are_not_used_are_pointed_out(tmp_path, notices, header, column):
    put(tmp_path, "train/a{n}.png", X[:1])
    put(tmp_path, "test/b{n}.png", X[1:2])
    rows = ["-,train/a1.png,cat", "-,test/b1.png,dog"]
    if column == "Usage":
        put(tmp_path, "images/{n}.png")
        rows = ["Training,1,cat", "PublicTest,2,dog"]
    (tmp_path / "all.csv").write_text("\n".join([header, *rows]))
    assert list(open_source(tmp_path / "all.csv").splits) == ["train"]
    assert f"The column {column} of" in notices()[-1]


def test_a_table_is_named_as_the_way_out_of_unclear_folders(tmp_path, notices):
    for pattern in ("Train/{label}/{n}.png", "Test/{n}.png", "Meta/{label}.png"):  # as GTSRB is on Kaggle
        put(tmp_path, pattern)
    for name in ("Meta", "Test"):
        table(tmp_path / f"{name}.csv", "Width,ClassId,Path", "8,{label}," + name + "/{n}.png")
    with pytest.raises(ToughenError, match="may be a split or a class"):
        open_source(tmp_path)
    assert "Test.csv. For those, name that file" in notices()[-1]
    assert_reads(tmp_path / "Test.csv")


def test_a_set_beside_unlabelled_test_images_is_no_class(tmp_path):
    for split in ("train", "valid"):
        write_images(tmp_path / "plants/plants" / split, ["healthy", "rust"], 2)
    write_images(tmp_path / "test", ["test"], 2)
    with pytest.raises(ToughenError, match=r"name .*plants.plants as the data"):
        open_source(tmp_path)


def test_parquet_with_other_columns_and_types(tmp_path):
    file = tmp_path / "set.parquet"
    encoded = [png(image) for image in X[:6]]
    pq.write_table(pa.table({"jpg": pa.array(encoded, pa.binary_view()), "species": NAMES}), file)
    assert_reads(file)

    put(tmp_path, "images/{n}.png")
    cells = [{"bytes": encoded[n] if n % 2 else None, "path": f"{n + 1}.png"} for n in range(6)]
    pq.write_table(pa.table({"image": cells, "mask": encoded, "age": range(6), "species": NAMES}), file, 4)
    with pytest.raises(ToughenError, match="columns age, species; pick one"):
        open_source(file)
    assert_reads(f"{file}#label-column=species")
    put(tmp_path, "images/{n}.png", X[6:7])
    assert_reads(f"{file}#label-column=species", torch.cat([X[6:7], X[1:6]]))


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        (["pets"], {"train": 4}),
        (["archive/pets/train", "archive/pets/test"], {"train": 4, "test": 4}),
        (["train_data/train", "train_data/val"], {"train": 4, "test": 4}),
        (["seg_train/seg_train", "seg_test/seg_test"], {"train": 4, "test": 4}),
        (["train/images", "test"], {"train": 4, "test": 4}),
    ],
)
def test_an_extra_level_is_passed_through(tmp_path, folders, sizes):
    for folder in folders:
        write_images(tmp_path / folder, ["cat", "dog"], 2)
    write_images(tmp_path, ["__MACOSX"], 1)
    splits = open_source(tmp_path).splits
    assert {name: len(split) for name, split in splits.items()} == sizes
    assert splits["train"].class_names == ("cat", "dog")


def test_a_lone_class_is_not_an_extra_level(tmp_path):
    write_images(tmp_path / "photos", ["ants/2025", "ants/2026"], 1)
    assert open_source(tmp_path, known_classes=["ant, emmet", "bee"]).splits["train"].class_names == ("ants",)
    write_images(tmp_path / "contest", ["train/train/a", "train/train/b", "test/test"], 1)
    assert list(open_source(tmp_path / "contest").splits) == ["train"]


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images", "labels"),
        ("X", "y"),
        ("trainX", "trainY"),
        ("cifar10.1_v6_data", "cifar10.1_v6_labels"),
        ("archive/train/imgs", "archive/train/targets"),
    ],
)
def test_a_pair_of_npy_files(tmp_path, images, labels):
    (tmp_path / images).parent.mkdir(parents=True, exist_ok=True)
    np.save(tmp_path / f"{images}.npy", X.permute(0, 2, 3, 1).contiguous().numpy())
    np.save(tmp_path / f"{labels}.npy", Y)
    for source in (tmp_path, tmp_path / f"{images}.npy"):
        found = read_split(source, "train")
        assert torch.equal(found.images, X)
        assert found.labels.tolist() == Y.tolist()


def test_npy_files_of_several_splits_or_variants(tmp_path):
    arrays = {"x_train": X[:6], "y_train": np.eye(3)[Y[:6]], "x_test": X[6:] / 255, "y_test": 2 - Y[6:]}
    for name, array in (arrays | {"class_names": ["a", "b", "c"]}).items():
        np.save(tmp_path / f"{name}.npy", array)
    assert read_split(tmp_path, "train").labels.tolist() == Y[:6].tolist()
    for source in (tmp_path, tmp_path / "x_test.npy"):
        found = read_split(source, "test")
        assert (found.labels.tolist(), found.class_names) == ((2 - Y[6:]).tolist(), ("a", "b", "c"))

    (corrupted := tmp_path / "corrupted").mkdir()
    for name, array in {"fog": X[:6], "snow": X[6:], "labels": Y[:6]}.items():
        np.save(corrupted / f"{name}.npy", array)
    assert torch.equal(read_split(corrupted / "snow.npy", "train").images, X[6:])
    with pytest.raises(ToughenError, match="name the file of images"):
        open_source(corrupted)
    np.save(corrupted / "labels.npy", np.array([{}] * 6))
    with pytest.raises(ToughenError, match="pickled"):
        open_source(corrupted / "snow.npy")


def test_an_npz_file_for_each_split(tmp_path):
    np.savez(tmp_path / "train.npz", X[:6], Y[:6])
    np.savez(tmp_path / "test.npz", images=X[6:], labels=Y[6:])
    assert torch.equal(read_split(tmp_path, "test").images, X[6:])


def as_dict(items):
    return {"pixel_values": torch.stack([item[0] for item in items]), "labels": [int(item[1]) for item in items]}


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"batch_size": 5, "shuffle": True, "drop_last": True}, range(12)),
        ({"batch_size": 5, "shuffle": True, "drop_last": True, "collate_fn": as_dict}, range(12)),
        ({"batch_size": None}, range(12)),
        ({"sampler": SubsetRandomSampler([7, 2, 9]), "collate_fn": as_dict}, [2, 7, 9]),
        ({"sampler": WeightedRandomSampler([0] * 9 + [1, 1, 50], 4)}, [9, 10, 11]),
        ({"batch_sampler": [[3, 1], [8]]}, [1, 3, 8]),
    ],
)
def test_a_data_loader_gives_each_of_its_images_once(options, rows):
    state = torch.get_rng_state()
    split = open_source(DataLoader(TensorDataset(X, torch.tensor(Y)), **options)).splits["train"]
    assert torch.equal(split.images, X[list(rows)])
    assert split.labels.tolist() == Y[list(rows)].tolist()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_data_loader_with_random_batches_is_refused():
    def noisy(items):
        return torch.rand(len(items), 3, 8, 8), torch.zeros(len(items))

    with pytest.raises(ToughenError, match="random transforms"):
        open_source(DataLoader(TensorDataset(X, torch.tensor(Y)), 4, collate_fn=noisy))
