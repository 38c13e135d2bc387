"""Attack a set block by block, so that memory does not grow with its size."""

import math
import operator
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from toughen.attacks import Attack, misclassified
from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.evaluation.crafting import Attacker
from toughen.evaluation.diagnose import PROBE_IMAGES, accuracy_warnings, diagnose
from toughen.evaluation.result import CLEAN, AttackScore, Result
from toughen.evaluation.resume import Journal, Outcome
from toughen.evaluation.save_images import Gallery
from toughen.runs import versions
from toughen.threats import Threat
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar
from toughen.utils.random import generator, seeded

_BLOCK_VALUES, _GPU_BLOCKS = 512 * 3 * 32 * 32, 10
_TRANSFER = "The images were crafted on other models, so this figure overstates robustness to a direct attack."
_POOR_SOURCE = "The source is no better than chance, so its images show little; a factory must load its weights."
_MISLED = "The gradients mislead on some images: a search without them got further, and was run at length."
_UNSAVED = "{} adversarial images were not saved, as no 8-bit form inside the ball fooled the model."
_TARGETED = "Only reaching the target class counted, so this figure overstates robustness to an untargeted attack."


def block_size(data: ImageSet, device: torch.device) -> int:
    # The last few images of a block keep a GPU as long as many do.
    return min(max(_BLOCK_VALUES // math.prod(data.shape), 64), 1024) * (
        _GPU_BLOCKS if device.type == "cuda" else 1
    )


def _blocks(data: ImageSet, device: torch.device, ranks: Ranks) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """This rank's. There are as many for each rank, so that all finish at about the same time."""
    size = block_size(data, device)
    if ranks.count > 1:
        size = math.ceil(len(data) / (math.ceil(len(data) / (size * ranks.count)) * ranks.count))
    for start in range(0, len(data), size)[ranks.rank :: ranks.count]:
        block = data[start : start + size].to(device)
        yield slice(start, start + len(block)), block.pixels(), block.labels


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
            _, x, y = next(_blocks(data, engine.device, Ranks()))
            warnings += [_POOR_SOURCE] * bool(accuracy_warnings(source.scores(x).argmax(1), y))
        yield Attacker(engine, source, threat, seed), warnings


def _attack_block(
    attacker: Attacker,
    attack: Attack,
    x: Tensor,
    y: Tensor,
    start: int,
    standing: Tensor,
    unbroken: Tensor,
    gallery: Gallery | None,
) -> Outcome:
    """It depends on no earlier block, so it comes out the same after an interruption."""
    counted, key = (
        [it.passes for it in (attacker.engine, attacker.source) if it],
        (attacker.seed, attack.name, start),
    )

    def tally() -> list[float]:
        return [time.perf_counter(), sum(it.forward for it in counted), sum(it.backward for it in counted)]

    with seeded(x.device, *key, "model"):
        before = tally()
        search = attacker.search(attack, x, y, generator(x.device, *key), skipped=~standing)
        broken, costs = search.broken.tolist(), list(map(operator.sub, tally(), before, strict=True))
        warnings = [_MISLED] if search.gradients_misled else []
        outcome = Outcome(broken, list(map(search.credits.get, range(len(x)))), warnings, costs)
        if gallery:
            outcome.unsaved = gallery.add(search, unbroken & search.broken, y, start, attacker.source is None)
    return outcome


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
    ranks: Ranks | None = None,
    journal: Journal | None = None,
) -> Result:
    """Each attack gets every image that is right when clean, so each has a figure of its own.

    `smaller` is the result at a smaller radius of the same norm: what was broken there stays broken.
    """
    for attack in attacks:
        attack.require_fit(threat)
    started, ranks, blocks = time.perf_counter(), ranks or Ranks(), []
    with (
        _prepared(engine, source, data, threat, seed) as (attacker, warnings),
        progress_bar(f"Attacking at {threat}", len(data) / ranks.count, progress) as advance,
    ):
        for where, x, y in _blocks(data, engine.device, ranks):
            answers, outcomes = attacker.ask(x, y), []
            unbroken = right = smaller.clean[where].to(x.device) if smaller else ~misclassified(answers, y)
            seen = (answers, *attacker.signature(x, y)) if journal else ()
            for attack in attacks:
                standing = smaller.attacks[attack.name].robust[where].to(x.device) if smaller else right
                work = partial(_attack_block, attacker, attack, x, y, where.start, standing, unbroken, gallery)
                key = (engine.tuning, attack.name, where.start, x, y, standing, *seen)
                outcomes.append(journal.recall(key, work) if journal else work())
                unbroken = unbroken & ~torch.tensor(outcomes[-1].broken, device=x.device)
                advance(len(x) / len(attacks))
            blocks.append((where, answers.argmax(1).cpu(), right.cpu(), outcomes))
        path = (attacker.source or attacker.engine).describe() if attacks else "plain"

    clean, predicted = torch.zeros(len(data), dtype=torch.bool), torch.zeros(len(data), dtype=torch.long)
    scores, unsaved = {attack.name: AttackScore(clean.clone()) for attack in attacks}, 0
    broken_by: list[str | None] = list(smaller.broken_by) if smaller else [None] * len(data)
    started -= sum(it.costs[0] for *_, outcomes in blocks for it in outcomes if it.recalled)
    for where, guesses, right, outcomes in chain(*ranks.gathered(blocks)):
        predicted[where], clean[where] = guesses, right
        causes = [
            earlier if is_right else CLEAN
            for earlier, is_right in zip(broken_by[where], right.tolist(), strict=True)
        ]
        for score, outcome in zip(scores.values(), outcomes, strict=True):
            score.robust[where] = ~torch.tensor(outcome.broken)
            score.add(*outcome.costs)
            causes = [earlier or stage for earlier, stage in zip(causes, outcome.stages, strict=True)]
            warnings += outcome.warnings
            unsaved += outcome.unsaved
        broken_by[where] = causes
    warnings += accuracy_warnings(predicted, data.labels.cpu()) + [_UNSAVED.format(unsaved)] * (unsaved > 0)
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
        for where, x, y in _blocks(data, engine.device, Ranks()):
            source, aim = (
                generator(x.device, seed, attack.name, where.start),
                None if target is None else target[where],
            )
            search = attacker.search(
                attack, x, y, source, target=None if aim is None else aim.to(x.device), stop_early=False
            )
            found.append(search.found.to(data.images.device))
    return torch.cat(found)
