"""Small models and data that several test files share."""

import io
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn

import toughen
from toughen.attacks.cascade.scheduler import Scheduler
from toughen.data import Sizing, SplitRecord, open_source, open_test
from toughen.methods import Batch, Context, Meter, Method
from toughen.threats import EVERYDAY

THREAT = toughen.Threat("linf", 0.05)
THREATS = [THREAT, toughen.Threat("l2", 0.4), toughen.Threat("l1", 2.0)]


def blobs(count=48, classes=3, shape=(3, 8, 8), dtype=torch.float32):
    """Noisy copies of one pattern for each class."""
    source = torch.Generator().manual_seed(1)
    patterns, y = torch.rand(classes, *shape, generator=source), torch.arange(count) % classes
    return (0.6 * patterns[y] + 0.4 * torch.rand(count, *shape, generator=source)).to(dtype), y


def tiny_net(classes=3, channels=3, dropout=0.0):
    torch.manual_seed(2)
    return nn.Sequential(
        nn.Conv2d(channels, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(8, classes),
    )


def linear_net(shape=(3, 8, 8), classes=2):
    torch.manual_seed(3)
    return nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), classes)).double()


def quick_train(model=None, data=None, **settings):
    """Train briefly with PGD and the usual optimiser. With `method=None` or `minutes`, toughen chooses."""
    defaults = {"threat": THREAT, "epochs": 2, "batch_size": 16, "progress": False, "device": "cpu"}
    if not settings.keys() & {"minutes", "recipe"}:
        defaults["method"] = "pgd"
    return toughen.train(tiny_net() if model is None else model, data or blobs(), **defaults | settings)


def shorten_everyday(monkeypatch):
    """Leave a report only the quickest of the everyday threats."""
    monkeypatch.setattr("toughen.analysis.everyday.EVERYDAY", {"blur": EVERYDAY["blur"]})


def shorten_square(monkeypatch):
    """Give Square few queries in the cascade and in AutoAttack."""
    short_rounds = (range(5), range(5, 10), range(10, 15), range(15, 20))
    monkeypatch.setattr("toughen.attacks.cascade.gradient_masking.SQUARE_ROUNDS", short_rounds)
    monkeypatch.setattr("toughen.attacks.cascade.attack._REFINING_QUERIES", range(30))
    monkeypatch.setattr("toughen.attacks.autoattack.SQUARE_QUERIES", 30)


def shorten_cascade(monkeypatch):
    """Keep every stage of the cascade, but with few steps. It is for tests that are not about its strength."""
    run_round = Scheduler.run_round

    def run_short_round(scheduler, plan, images):
        run_round(scheduler, plan._replace(steps=min(plan.steps, 20)), images)  # the fewest with a random start

    monkeypatch.setattr(Scheduler, "run_round", run_short_round)
    shorten_square(monkeypatch)


def use_few_digits(monkeypatch):
    """Make the data set `digits` 80 training and 20 test images."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    digits.update(images=digits.images[:100], target=digits.target[:100])
    monkeypatch.setattr("sklearn.datasets.load_digits", lambda: digits)


def set_up(spec, settings, features=None, y=None, clean=None, progress=0.0, padding=0):
    """A method outside the loop, and a batch for it."""
    method, model, example = (
        Method.build(spec, settings, THREAT),
        tiny_net().double(),
        blobs(4, dtype=torch.float64)[0],
    )
    for part in method.parts:
        source = torch.Generator().manual_seed(0)
        part.context = Context(model, 3, THREAT, example, features, 48, padding, lambda module: module, source)
        part.setup(part.context)
    return method, Batch(None, None, clean, y, progress, Meter())


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def read_split(data, split, limit=None, image_size=None):
    """Return one split in the source's own order. A source without that split gives the one that it has."""
    source = open_source(data)
    if split in source.splits:
        source = replace(source, splits={"test": source.splits[split]})
    return open_test(source, Sizing(image_size), limit, SplitRecord(), is_own_source=False).images


def png(image):
    """From a uint8 tensor (channels, height, width)."""
    buffer = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(buffer, "PNG")
    return buffer.getvalue()


def write_parquet(path, images, labels, names=None, columns=("image", "label")):
    cells = [{"bytes": image if isinstance(image, bytes) else png(image), "path": None} for image in images]
    table = pa.table({columns[0]: cells, columns[1]: labels})
    if names:
        described = {"info": {"features": {columns[1]: {"names": names}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(described)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_folder(folder, names=("cat", "dog", "fox"), shape=(3, 8, 8)):
    x, y = blobs(shape=shape)
    x = (255 * x).to(torch.uint8)
    write_parquet(folder / "train-00000-of-00001.parquet", x[:36], y[:36].tolist(), list(names))
    write_parquet(folder / "test-00000-of-00001.parquet", x[36:], y[36:].tolist(), list(names))
    return x, y


def write_images(root, folders, count, shape=(3, 8, 8)):
    """`count` random PNG files in each folder. Returns them all, in order."""
    images = torch.randint(256, (len(folders), count, *shape), dtype=torch.uint8)
    for folder, some in zip(folders, images, strict=True):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(some):
            (root / folder / f"{number:03}.png").write_bytes(png(image))
    return images.flatten(0, 1)
