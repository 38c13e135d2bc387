"""Read a torch `Dataset` or `DataLoader` into memory."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from toughen.data.decode import pillow_to_array
from toughen.data.readers.arrays import as_tensor
from toughen.utils.errors import ToughenError

_ITEMS_READ_TWICE = 16  # to notice random transforms
_IMAGE_KEYS = ("image", "images", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target")

type TorchData = Dataset[Any] | DataLoader[Any]
type _Pair = tuple[Tensor, Tensor]


def to_arrays(data: TorchData) -> _Pair:
    """Return all images and labels, in the order of the `Dataset`."""
    if isinstance(data, DataLoader):
        return _stacked(_read_loader(data))
    if type(data) is TensorDataset and len(data.tensors) > 1:
        return data.tensors[0], data.tensors[1]
    return _stacked(_read_dataset(data))


def dataset_classes(data: object) -> tuple[str, ...] | None:
    """Return the names of the labels, if the data is a `Dataset` that lists them as torchvision's sets do."""
    dataset = data
    while isinstance(dataset, DataLoader | Subset):
        dataset = dataset.dataset
    if isinstance(dataset, ConcatDataset):
        listed = set(map(dataset_classes, dataset.datasets))
        return listed.pop() if len(listed) == 1 else None
    names = getattr(dataset, "classes", None) if isinstance(dataset, Dataset) else None
    if getattr(dataset, "target_transform", None) is not None or not isinstance(names, list | tuple):
        return None
    if not all(isinstance(name, str) for name in names):
        return None
    labels = {name: label for label, name in enumerate(names)}
    return tuple(names) if getattr(dataset, "class_to_idx", labels) == labels else None


def _read_dataset(dataset: Dataset[Any], indices: Iterable[Any] | None = None) -> list[_Pair]:
    if isinstance(dataset, IterableDataset):
        return [_single_pair(item) for item in dataset]
    if indices is None and not isinstance(dataset, Sized):
        raise ToughenError("The Dataset has no length; give it __len__, or make it an IterableDataset.")
    rows = list(range(len(dataset)) if indices is None else indices)  # type: ignore[arg-type]
    pairs = [_single_pair(dataset[row]) for row in rows]
    _require_same(pairs, (_single_pair(dataset[row]) for row in rows))
    return pairs


def _read_loader(loader: DataLoader[Any]) -> list[_Pair]:
    """Return each image that the loader can give, once: shuffling, `drop_last` and resampling do not count."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    indices = None if is_stream else _indices(loader)
    is_batched = loader.batch_size is not None or loader.batch_sampler is not None
    if is_batched and loader.collate_fn is default_collate and loader.num_workers == 0:
        return _read_dataset(loader.dataset, indices)

    def read(rows: list[Any] | None, workers: int) -> Iterator[_Pair]:
        batches = DataLoader(
            loader.dataset,
            batch_size=(loader.batch_size or 1) if is_batched else None,
            sampler=rows,
            collate_fn=loader.collate_fn,
            num_workers=workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context if workers else None,
            generator=torch.Generator(),  # or it would draw from the caller's random stream
        )
        for batch in batches:
            images, labels = _pair(batch)
            if not is_batched and labels.numel() == 1 and images.dim() < 4:
                yield images, labels.squeeze()
                continue
            if len(images) != len(labels):
                raise ToughenError(f"A batch has {len(images)} images but {len(labels)} labels; give one for each.")
            # Copied, since each batch of a worker keeps a file open for as long as it lives.
            yield from zip(images.clone(), labels.clone(), strict=True)

    pairs = list(read(indices, loader.num_workers))
    if indices is not None:
        _require_same(pairs, read(indices, workers=0))
    return pairs


def _indices(loader: DataLoader[Any]) -> list[Any]:
    """Return the items of its `Dataset` that a loader draws from, in order."""
    batches: Any = loader.batch_sampler
    sampler = batches.sampler if isinstance(batches, BatchSampler) else loader.sampler
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, RandomSampler):
        return list(range(len(sampler.data_source)))
    if isinstance(sampler, DistributedSampler):
        return list(range(len(loader.dataset)))  # type: ignore[arg-type]
    is_own_batching = batches is not None and not isinstance(batches, BatchSampler)
    with torch.random.fork_rng(devices=[]):
        drawn = list(chain.from_iterable(batches) if is_own_batching else sampler)
    if drawn and isinstance(drawn[0], list):  # the Dataset makes the batches itself
        return drawn
    return sorted({index if isinstance(index, str) else int(index) for index in drawn})


def _pair(item: Any) -> _Pair:
    """Return the image and the label of an item, or the images and labels of a batch."""
    if isinstance(item, Mapping):
        image_key = next((key for key in _IMAGE_KEYS if key in item), None)
        label_key = next((key for key in _LABEL_KEYS if key in item), None)
        if image_key is None or label_key is None:
            raise ToughenError(
                f"The Dataset yields the keys {', '.join(map(str, item))}; it needs image and label."
            )
        item = item[image_key], item[label_key]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ToughenError(f"The Dataset yields a {type(item).__name__}; it must yield (image, label) pairs.")
    image = pillow_to_array(item[0]) if isinstance(item[0], Image.Image) else item[0]
    return as_tensor(image, "images").cpu(), as_tensor(item[1], "labels").cpu()


def _single_pair(item: Any) -> _Pair:
    image, label = _pair(item)
    return image, label.squeeze()


def _stacked(pairs: list[_Pair]) -> _Pair:
    if not pairs:
        raise ToughenError("The data is empty; pass at least one image.")
    images, labels = zip(*pairs, strict=True)
    first = images[0]
    for index, image in enumerate(images):
        if image.shape != first.shape or image.dtype != first.dtype:
            raise ToughenError(
                f"Image {index} of the Dataset is {image.dtype} {tuple(image.shape)} but image 0 is "
                f"{first.dtype} {tuple(first.shape)}; make them alike in its transform."
            )
    return torch.stack(images), torch.stack(labels)


def _require_same(pairs: list[_Pair], read_again: Iterable[_Pair]) -> None:
    for (image, _), (image_again, _) in zip(pairs, islice(read_again, _ITEMS_READ_TWICE), strict=False):
        if not torch.equal(image, image_again):
            raise ToughenError(
                "The Dataset has random transforms, but it is read only once; remove them and use the "
                "settings augment.crop and augment.flip, which draw afresh in every epoch."
            )
