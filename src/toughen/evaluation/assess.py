"""Attack a set block by block, so that memory does not grow with its size."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from toughen.attacks import Attack, misclassified
from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.errors import ToughenError
from toughen.evaluation.crafting import Attacker
from toughen.evaluation.diagnose import PROBE_IMAGES, accuracy_warnings, diagnose
from toughen.evaluation.result import CLEAN, AttackScore, Result
from toughen.evaluation.saving import Gallery
from toughen.progress import progress_bar
from toughen.randomness import generator, seeded
from toughen.runs import versions
from toughen.threats import Threat

_BLOCK_VALUES, _GPU_BLOCKS = 512 * 3 * 32 * 32, 10
_TRANSFER = "The images were crafted on other models, so this figure overstates robustness to a direct attack."
_POOR_SOURCE = "The source is no better than chance, so its images show little; a factory must load its weights."
_TARGETED = "Only reaching the target class counted, so this figure overstates robustness to an untargeted attack."


def block_size(data: ImageSet, device: torch.device) -> int:
    # The last few images of a block keep a GPU as long as many do.
    return min(max(_BLOCK_VALUES // math.prod(data.shape), 64), 1024) * (
        _GPU_BLOCKS if device.type == "cuda" else 1
    )


def _blocks(data: ImageSet, device: torch.device) -> Iterator[tuple[slice, Tensor, Tensor]]:
    size = block_size(data, device)
    for start in range(0, len(data), size):
        block = data[start : start + size].to(device)
        yield slice(start, start + size), block.pixels(), block.labels


@contextmanager
def _prepared(
    engine: Engine, source: Engine | None, data: ImageSet, threat: Threat, seed: int
) -> Iterator[tuple[Attacker, list[str]]]:
    data.require_labels_below(engine.classes)
    threat.require_smaller_than(data.shape)
    if source and source.classes != engine.classes:
        raise ToughenError(f"The source has {source.classes} classes but the model {engine.classes}; use one task.")
    sample = data[:: -(-len(data) // PROBE_IMAGES)].to(engine.device)
    with engine.pinned(), source.pinned() if source else nullcontext(), seeded(engine.device, seed, "evaluate"):
        engine, warnings = diagnose(engine, sample.pixels(), sample.labels, threat)
        source = source and diagnose(source, sample.pixels(), sample.labels, threat).engine
        if source:
            _, x, y = next(_blocks(data, engine.device))
            warnings += [_POOR_SOURCE] * bool(accuracy_warnings(source.scores(x).argmax(1), y))
        yield Attacker(engine, source, threat, seed), warnings


def assess(
    engine: Engine,
    data: ImageSet,
    attacks: Sequence[Attack],
    threat: Threat,
    seed: int,
    *,
    source: Engine | None = None,
    smaller: Result | None = None,
    gallery: Gallery | None = None,
    progress: bool = False,
) -> Result:
    """Each attack gets every image that is right when clean, so each has a figure of its own.

    `smaller` is the result at a smaller radius of the same norm: what was broken there stays broken.
    """
    for attack in attacks:
        attack.require_fit(threat)
    started, counted = time.perf_counter(), [it.passes for it in (engine, source) if it]
    clean, predicted = torch.zeros(len(data), dtype=torch.bool), torch.zeros(len(data), dtype=torch.long)
    scores = {attack.name: AttackScore(clean.clone()) for attack in attacks}
    broken_by: list[str | None] = list(smaller.broken_by) if smaller else [None] * len(data)

    def tally() -> Tensor:
        figures = [time.perf_counter(), sum(it.forward for it in counted), sum(it.backward for it in counted)]
        return torch.tensor(figures, dtype=torch.float64)

    with (
        _prepared(engine, source, data, threat, seed) as (attacker, warnings),
        progress_bar(f"Attacking at {threat}", len(data), progress) as advance,
    ):
        for where, x, y in _blocks(data, engine.device):
            answers = attacker.ask(x, y)
            right = smaller.clean[where].to(x.device) if smaller else ~misclassified(answers, y)
            predicted[where], clean[where], unbroken = answers.argmax(1), right, right
            for position in (~right).nonzero()[:, 0].tolist():
                broken_by[where.start + position] = CLEAN
            for attack in attacks:
                before, score = tally(), scores[attack.name]
                standing = smaller.attacks[attack.name].robust[where].to(x.device) if smaller else right
                search = attacker.search(
                    attack, x, y, generator(x.device, seed, attack.name, where.start), skipped=~standing
                )
                score.robust[where] = ~search.broken
                score.add(*(tally() - before).tolist())
                for position, stage in search.credits.items():
                    broken_by[where.start + position] = broken_by[where.start + position] or stage
                if gallery:
                    gallery.add(search, unbroken & search.broken, y, where.start, may_retry=source is None)
                unbroken = unbroken & ~search.broken
                warnings += search.warnings
                advance(len(x) / len(attacks))
        path = (attacker.source or attacker.engine).describe() if attacks else "plain"
    warnings += accuracy_warnings(predicted, data.labels.cpu()) + (gallery.warnings() if gallery else [])
    warnings += [_TRANSFER] * bool(source) + [_TARGETED] * bool(
        attacks and all(attack.target for attack in attacks)
    )
    seconds = time.perf_counter() - started
    return Result(
        threat, scores, clean, predicted, broken_by, seed, seconds, path, versions(), list(dict.fromkeys(warnings))
    )


def craft(
    engine: Engine, data: ImageSet, attack: Attack, threat: Threat, seed: int, target: Tensor | None
) -> Tensor:
    """The attack's images, whether or not they fool the model, on the data's device."""
    found = []
    with _prepared(engine, None, data, threat, seed) as (attacker, _):
        for where, x, y in _blocks(data, engine.device):
            source, aim = (
                generator(x.device, seed, attack.name, where.start),
                None if target is None else target[where],
            )
            search = attacker.search(
                attack, x, y, source, target=None if aim is None else aim.to(x.device), stop_early=False
            )
            found.append(search.found.to(data.images.device))
    return torch.cat(found)
