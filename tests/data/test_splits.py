"""No test image is trained on, and the format of the data makes no difference."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import png, quick_train, read_split, same_weights, tiny_net, write_images, write_parquet
from PIL import Image
from torch import nn

import toughen
from toughen import ToughenError
from toughen.data import BatchLoader, from_arrays
from toughen.evaluation import open_evaluator

CLASSES = ["cat", "dog", "fox"]


class Witness(nn.Module):
    """Notes each image that it is updated on."""

    seen = set()  # noqa: RUF012 (shared with its copies)

    def __init__(self):
        super().__init__()
        self.seen.clear()
        self.linear = nn.Linear(192, 3)

    def forward(self, x):
        if self.training and torch.is_grad_enabled():
            self.seen.update(contents(x))
        return self.linear(x.flatten(1))


def contents(pixels):
    return {image.tobytes() for image in (255 * pixels.detach()).round().byte().numpy()}


def witnessed(data, **settings):
    return quick_train(Witness(), data, method="natural", engine={"fast": False}, **settings)


def examined(run, data=None, **module):
    return open_evaluator(run, data, module).images


@pytest.mark.parametrize("image_size", [None, 11])
def test_the_same_pixels_give_the_same_weights(tmp_path, image_size):
    x = write_images(tmp_path / "folder", CLASSES, 10)
    y = torch.arange(30) // 10
    order = torch.randperm(30).tolist()
    rows = [f"folder/{CLASSES[row // 10]}/{row % 10:03}.png,{CLASSES[row // 10]}" for row in order]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *rows]))
    write_parquet(tmp_path / "set.parquet", x.flip(0), y.flip(0).tolist(), CLASSES)
    np.savez(tmp_path / "set.npz", x=x[order].permute(0, 2, 3, 1).numpy(), y=y[order].numpy())
    files = [tmp_path / name for name in ("folder", "list.csv", "set.parquet", "set.npz")]
    arrays = [(x[order], y[order])]
    if image_size is None:  # floats are resized without rounding
        arrays.append((x / 255, y))
    for sources, holdout in ((files, {}), (files[:1] + arrays, {"share": 0})):
        first, *others = (quick_train("smallcnn", data, image_size=image_size, holdout=holdout) for data in sources)
        assert all(same_weights(first.model, other.model) for other in others)
    assert not same_weights(first.model, quick_train("smallcnn", (x, y.flip(0)), image_size=image_size).model)


def test_the_held_out_split_is_stratified_unseen_and_kept(tmp_path):
    data = tmp_path / "data"
    run = tmp_path / "run"
    x = torch.cat([write_images(data, CLASSES[:2], 20), write_images(data, CLASSES[2:], 5)])
    for file in list(data.glob("*/*.png")):  # every image has a copy in another format
        Image.open(file).save(file.with_suffix(".bmp"))
    witnessed(data, out=run)
    trained = set(Witness.seen)
    test = examined(run, model=Witness())
    assert test.labels.bincount().tolist() == [4, 4, 1]
    assert trained == contents(x / 255) - contents(test.pixels())
    assert len(json.loads((run / "split.json").read_text())["test"]) == 9
    witnessed(data, seed=1)
    assert Witness.seen == trained

    for file in list(data.glob("*/*")):
        file.rename(file.with_stem(f"old {file.stem}"))
    write_images(data, CLASSES, 7)
    assert torch.equal(examined(run, model=Witness()).images, test.images)
    shutil.rmtree(data / "fox")
    with pytest.raises(ToughenError, match=r"test image fox/00.\.bmp has changed or gone"):
        examined(run, model=Witness())


def test_evaluating_on_other_folders(tmp_path):
    write_images(tmp_path / "data", CLASSES, 10)
    run = quick_train("smallcnn", tmp_path / "data", out=tmp_path / "run")

    def evaluated(data):
        result = toughen.evaluate(run, data, attacks="fgsm", progress=False)
        return result.n, [warning for warning in result.warnings if "trained on" in warning]

    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    write_images(tmp_path / "new", ["dog"], 4, (1, 20, 9))
    assert (evaluated(None), evaluated(tmp_path / "moved"), evaluated(tmp_path / "new")) == (
        (6, []),
        (6, []),
        (4, []),
    )
    assert examined(tmp_path / "run", tmp_path / "new").labels.tolist() == [1] * 4
    shutil.copytree(tmp_path / "data/cat", tmp_path / "new/cat")
    assert evaluated(tmp_path / "new") == (6, ["8 images were left out, as the model was trained on them."])
    write_images(tmp_path / "new", ["owl"], 1)
    with pytest.raises(ToughenError, match="'owl'"):
        evaluated(tmp_path / "new")


def test_given_splits_are_kept_apart(tmp_path):
    train, _, _ = (write_images(tmp_path / split, CLASSES, 4) for split in ("train", "val", "test"))
    for split in ("val", "test"):
        shutil.copy(tmp_path / split / "cat/000.png", tmp_path / f"train/cat/from {split}.png")
    run = witnessed(tmp_path)
    assert Witness.seen == contents(train / 255)
    assert "validation_clean" in run.history[0]
    assert "validation_clean" not in witnessed(tmp_path, validation=0).history[0]


def test_what_an_earlier_run_saw_never_tests_the_next(tmp_path):
    write_images(tmp_path / "data", CLASSES, 10)
    witnessed(tmp_path / "data", out=tmp_path / "a")
    seen = set(Witness.seen)
    witnessed(tmp_path / "data", weights=tmp_path / "a", holdout={"seed": 1}, out=tmp_path / "b")
    test = examined(tmp_path / "b", model=Witness())
    assert len(test) == 6
    assert not seen & contents(test.pixels())


def test_a_limit_holds_for_both_splits(tmp_path):
    write_images(tmp_path / "data", CLASSES, 30)
    run = witnessed(tmp_path / "data", limit=12)
    assert (len(Witness.seen), toughen.evaluate(run, attacks="fgsm", progress=False).n) == (12, 3)


def test_extra_data_is_matched_by_name_and_holds_no_test_image(tmp_path):
    train, test = (write_images(tmp_path / "data" / split, CLASSES, 8) for split in ("train", "test"))
    extra = write_images(tmp_path / "extra", ["fox"], 2)
    (tmp_path / "extra/fox/leak.png").write_bytes(png(test[-1]))
    run = witnessed(tmp_path / "data", extra=tmp_path / "extra", epochs=40, lr=0.5)
    assert Witness.seen == contents(torch.cat([train, extra]) / 255)
    assert run.model(extra / 255).argmax(1).tolist() == [2, 2]
    with pytest.raises(ToughenError, match="--extra"):
        witnessed(tmp_path / "data", extra={"share": 0.5})


def test_each_batch_has_its_share_of_extra_data_streamed_or_not(tmp_path, device):
    x = write_images(tmp_path, CLASSES, 20)
    extra = from_arrays(torch.rand(9, 3, 8, 8), torch.ones(9))
    mapped = read_split(tmp_path, "train")
    sizes = [16, 16, 16, 12]
    streamed, resident = (
        list(BatchLoader(data, device, extra, 0.7).epoch(sizes, torch.Generator(device).manual_seed(0)))
        for data in (mapped, from_arrays(x, mapped.labels))
    )
    pixels = torch.cat([x / 255, extra.images]).to(device)
    labels = torch.cat([mapped.labels, extra.labels]).to(device)
    assert [(len(batch.rows), int((batch.rows >= 60).sum())) for batch in streamed] == [
        (16, 11),
        (16, 11),
        (16, 12),
        (12, 8),
    ]
    for batch, other in zip(streamed, resident, strict=True):
        assert all(map(torch.equal, batch, other, strict=True))
        assert torch.allclose(batch.images, pixels[batch.rows])
        assert torch.equal(batch.labels, labels[batch.rows])


def test_one_class_and_a_head_that_does_not_fit(tmp_path):
    write_images(tmp_path, ["cat"], 5)
    with pytest.raises(ToughenError, match="same label, 'cat'"):
        quick_train(data=tmp_path)
    write_images(tmp_path, CLASSES, 5)
    for outputs in (2, 10):
        for call in (quick_train, toughen.evaluate):
            with pytest.raises(
                ToughenError, match=rf"{outputs} outputs but the data has 3 classes \(cat, dog, fox\)"
            ):
                call(tiny_net(outputs), tmp_path)


def test_the_first_images_of_a_loader_have_every_class():
    data = from_arrays(torch.rand(50, 1, 2, 2), torch.tensor([0] * 45 + [1] * 3 + [2] * 2))
    assert BatchLoader(data, torch.device("cpu")).first(6).labels.bincount().tolist() == [2, 2, 2]
