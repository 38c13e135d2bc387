"""Attack a set block by block, so that memory does not grow with its size."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from toughen.attacks import Attack, Search, misclassified
from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.evaluation.result import AttackScore, Result
from toughen.progress import progress_bar
from toughen.randomness import generator, seeded
from toughen.runs import versions
from toughen.threats import Threat

_BLOCK_VALUES = 512 * 3 * 32 * 32


def block_size(data: ImageSet) -> int:
    return min(max(_BLOCK_VALUES // math.prod(data.shape), 64), 1024)


def _blocks(data: ImageSet, device: torch.device) -> Iterator[tuple[slice, Tensor, Tensor]]:
    size = block_size(data)
    for start in range(0, len(data), size):
        block = data[start : start + size].to(device)
        yield slice(start, start + size), block.pixels(), block.labels


def assess(
    engine: Engine,
    data: ImageSet,
    attacks: Sequence[Attack],
    threat: Threat,
    seed: int,
    progress: bool = False,
) -> Result:
    """Each attack gets every image that is right when clean, so each has a figure of its own."""
    data.require_labels_below(engine.classes)
    started = time.perf_counter()
    clean, robust = torch.zeros(2, len(data), dtype=torch.bool)
    predicted = torch.zeros(len(data), dtype=torch.long)
    scores = {attack.name: AttackScore() for attack in attacks}
    with (
        engine.pinned(),
        seeded(engine.device, seed, "evaluate"),
        progress_bar("Attacking", len(data), progress) as advance,
    ):
        for where, x, y in _blocks(data, engine.device):
            answers = engine.scores(x)
            right = ~misclassified(answers, y)
            predicted[where], clean[where], robust[where] = answers.argmax(1), right, right
            for attack in attacks:
                before, clock, score = replace(engine.passes), time.perf_counter(), scores[attack.name]
                search = Search(engine, x, y, threat, generator(x.device, seed, attack.name, where.start))
                search.broken |= ~right
                attack(search)
                robust[where] &= ~search.broken.cpu()
                score.robust_accuracy += int((~search.broken).sum())
                score.seconds += time.perf_counter() - clock
                score.forward_passes += engine.passes.forward - before.forward
                score.backward_passes += engine.passes.backward - before.backward
                advance(len(x) / len(attacks))
        path = engine.describe() if attacks else "plain"
    for score in scores.values():
        score.robust_accuracy /= len(data)
    warnings = []
    if len(predicted.unique()) == 1 < len(data.labels.unique()):
        warnings.append("The model gives every image the same class: its accuracy is that class's share.")
    seconds = time.perf_counter() - started
    return Result(threat, scores, clean, robust, seed, seconds, path, versions(), warnings)


def craft(engine: Engine, data: ImageSet, attack: Attack, threat: Threat, seed: int) -> Tensor:
    """The attack's images, whether or not they fool the model, on the data's device."""
    data.require_labels_below(engine.classes)
    found = []
    with engine.pinned(), seeded(engine.device, seed, "evaluate"):
        for where, x, y in _blocks(data, engine.device):
            source = generator(x.device, seed, attack.name, where.start)
            search = Search(engine, x, y, threat, source, stop_early=False)
            attack(search)
            found.append(search.found.to(data.images.device))
    return torch.cat(found)
