"""Attack a model's test images block by block, and add up the verdicts."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.attacks import Attack, margin, misclassified, parse_attack
from toughen.data import ImageSet, TestImages
from toughen.engine import Engine
from toughen.evaluation.block_attack import Block, BlockAttacker, block_size, blocks_of, wrong_answers
from toughen.evaluation.diagnosis import Diagnosis, diagnose
from toughen.evaluation.fingerprint import figure_fingerprint
from toughen.evaluation.mismatch import BetterNormalisation, find_better_normalisation
from toughen.evaluation.preprocessing import Preprocessing
from toughen.evaluation.progress import Progress
from toughen.evaluation.randomness import ChangedAnswerError, require_same_mistakes
from toughen.evaluation.result import AttackResult, Result, share_of
from toughen.evaluation.resume import BlockOutcome, ResumeCache
from toughen.evaluation.save_images import ImageWriter
from toughen.evaluation.verdicts import CLEAN, ImageVerdicts, image_digests
from toughen.evaluation.warnings import Evidence, evaluation_warnings, gradient_warning, outside_threat_warning
from toughen.models import Fingerprint, ModelInfo, digest, missing_gradients
from toughen.runs import versions
from toughen.threats import Threat
from toughen.utils.allocator import reusing_memory
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar, say
from toughen.utils.random import all_seeded, generator

log = logging.getLogger("toughen")


class _AttackedBlock(NamedTuple):
    rows: slice
    predicted: Tensor
    margins: Tensor
    is_right: Tensor  # when clean
    outcomes: list[BlockOutcome]  # of each attack
    earlier_seconds: float  # of the outcomes that an interrupted command found


@dataclass(eq=False)
class Evaluator:
    """One model and its test images, which can be attacked under any threat."""

    engine: Engine
    test: TestImages
    info: ModelInfo = field(default_factory=ModelInfo)
    seed: int = 0
    source: Engine | None = None  # attacks are crafted on this model, and only scored on the one under test
    ranks: Ranks = field(default_factory=Ranks)  # they share the images out
    progress: bool = False
    resumable: bool = False  # outcomes are cached, so that an interrupted evaluation goes on where it stopped
    save: Path | None = None  # a folder for the adversarial images; only with `resumable`
    knows_normalisation: bool = True  # otherwise the usual ones are tried, to warn of a forgotten one
    _known_random: bool = field(default=False, init=False)  # the model has changed an answer under attack

    @classmethod
    def of_images(cls, engine: Engine, images: ImageSet, seed: int = 0, ranks: Ranks | None = None) -> Evaluator:
        """Return an evaluator for images that need no choosing, such as a validation set."""
        return cls(engine, TestImages(images, torch.arange(len(images))), seed=seed, ranks=ranks or Ranks())

    @property
    def images(self) -> ImageSet:
        """The test images."""
        return self.test.images

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How the test images reach the model, if they come from a source."""
        if self.test.image_format is None:
            return None
        return Preprocessing.of(self.test.image_format, self.test.resized, self.engine.module)

    @cached_property
    def better_normalisation(self) -> BetterNormalisation | None:
        """A usual normalisation under which the model is clearly more accurate, unless its own is known."""
        if self.knows_normalisation or self.preprocessing is None:
            return None
        knows_order = self.test.class_map is None or self.test.class_map.is_by_name
        return find_better_normalisation(self.engine, self.images, self.preprocessing, knows_order)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Changes with the model's weights or code, with the source's, and with the attacks' code."""
        return figure_fingerprint([engine.module for engine in self._engines], self.images.shape)

    def evaluate(self, attacks: Sequence[Attack], threat: Threat) -> Result:
        """Return the result under one threat. Each attack gets every image that is right when clean."""
        return self.sweep(attacks, [threat])[0]

    def sweep(self, attacks: Sequence[Attack], threats: Sequence[Threat]) -> list[Result]:
        """Return a result for each threat. What breaks at one size is not attacked at harsher ones of its kind."""
        if self.source is None and missing_gradients(self.engine.module):
            attacks = _with_square(attacks)
        for threat in threats:
            threat.require_smaller_than(self.images.shape)
            for attack in attacks:
                attack.require_fit(threat)
        results: dict[Threat, Result] = {}
        latest_by_norm: dict[str, Result] = {}
        caches = []
        for threat in sorted(set(threats), key=lambda threat: (threat.norm, threat.harshness)):
            cache, writer = self._begin(attacks, threat) if self.resumable else (None, None)
            results[threat] = self._evaluate(attacks, threat, latest_by_norm.get(threat.norm), cache, writer)
            latest_by_norm[threat.norm] = results[threat]
            if cache is not None:
                caches.append(cache)
        for cache in caches:
            cache.remove()
        return [results[threat] for threat in threats]

    def adversarial_images(self, attack: Attack, threat: Threat, target: Tensor | None = None) -> Tensor:
        """Return the attack's images, whether or not they fool the model, on the data's device."""
        found = []
        outside_threat = 0
        with self.attacking(threat) as (attacker, diagnosis):
            warning = gradient_warning(diagnosis)
            if warning is not None:
                log.warning("Warning: %s", warning)
            for rows, x, y in blocks_of(self.images, self.engine.device):
                draws = generator(x.device, self.seed, attack.name, rows.start)
                block_target = None if target is None else target[rows].to(x.device)
                state = attacker.run(attack, x, y, draws, target=block_target, stop_early=False)
                found.append(state.found.to(self.images.device))
                outside_threat += state.outside_threat
        warning = outside_threat_warning({attack.name: outside_threat})
        if warning is not None:
            log.warning("Warning: %s The clean images are returned in their place.", warning)
        return torch.cat(found)

    @contextmanager
    def attacking(self, threat: Threat) -> Iterator[tuple[BlockAttacker, Diagnosis]]:
        """Freeze the models and diagnose them, then yield an attacker that gets past what was found."""
        self.images.require_labels_below(self.engine.classes)
        threat.require_smaller_than(self.images.shape)
        if self.source and self.source.classes != self.engine.classes:
            raise ToughenError(
                f"The source has {self.source.classes} classes but the model {self.engine.classes}; use one task."
            )
        with reusing_memory(), ExitStack() as stack:
            for engine in self._engines:
                stack.enter_context(engine.pinned())
            stack.enter_context(all_seeded(self.engine.device, self.seed, "evaluate"))
            diagnosis = diagnose(self.engine, self.images, threat, self._known_random)
            source = diagnose(self.source, self.images, threat).engine if self.source else None
            blocks = len(self.images) / (block_size(self.images, self.engine.device) * self.ranks.count)
            attacker = BlockAttacker(
                diagnosis.engine, source, threat, self.seed, diagnosis.tie_ranges, blocks=max(blocks, 1)
            )
            yield attacker, diagnosis

    @contextmanager
    def _attacking_with_progress(
        self, attacks: Sequence[Attack], threat: Threat
    ) -> Iterator[tuple[BlockAttacker, Diagnosis, Progress]]:
        """Do as `attacking` does, under a bar that starts before the diagnosis, which is slow on a large model."""
        with progress_bar(f"Attacking at {threat}", 1, self.progress) as advance:
            progress = Progress(attacks, threat, len(self.images) / self.ranks.count, advance)
            with (
                progress.following(self._engines if self.progress else []),
                self.attacking(threat) as (attacker, diagnosis),
                progress.following(attacker.engines if self.progress else []),  # the diagnosis may make new ones
            ):
                yield attacker, diagnosis, progress

    @property
    def _engines(self) -> list[Engine]:
        return [self.engine, self.source] if self.source else [self.engine]

    def _begin(self, attacks: Sequence[Attack], threat: Threat) -> tuple[ResumeCache, ImageWriter | None]:
        """Open the cache of this very evaluation, and the folder for its images."""
        names = [attack.name for attack in attacks]
        name = digest(self.fingerprint.exact, versions(), self.seed, threat, names, self.save, self.images.labels)
        if self.ranks.count > 1:
            self.ranks.require_same("images", self.images.fingerprint())
            self.ranks.require_same("models or settings", name)
        cache = ResumeCache(name)
        if self.save and not any(self.ranks.gathered(any(self.save.glob("*.png")))):
            cache.remove()  # whatever it has saved is gone
        resumes = any(self.ranks.gathered(cache.exists()))
        if resumes:
            say(f"Resuming the evaluation at {threat}.", self.progress)
        writer = ImageWriter(self.save, self.test, resumes) if self.save else None
        self.ranks.gathered(None)  # no rank writes before all have looked
        cache.create()
        return cache, writer

    def _evaluate(
        self,
        attacks: Sequence[Attack],
        threat: Threat,
        smaller: Result | None,
        cache: ResumeCache | None,
        writer: ImageWriter | None,
    ) -> Result:
        """`smaller` is the result at a milder size of the same kind: what was broken there stays broken."""
        started = time.perf_counter()
        own_blocks = []
        changed_answer = False
        with self._attacking_with_progress(attacks, threat) as (attacker, diagnosis, progress):
            source_predicted = self._source_predictions(attacker)
            try:
                for block in blocks_of(self.images, self.engine.device, self.ranks):
                    own_blocks.append(_attack_block(attacker, attacks, block, smaller, cache, writer, progress))
            except ChangedAnswerError:
                changed_answer = True
            path = (attacker.source or attacker.engine).describe_used() if attacks else "plain"

        if any(self.ranks.gathered(changed_answer)):  # the probe missed that the model is random
            self._known_random = True
            return self._evaluate(attacks, threat, smaller, cache, writer)

        blocks = sorted(chain(*self.ranks.gathered(own_blocks)), key=lambda block: block.rows.start)
        outcomes = [outcome for block in blocks for outcome in block.outcomes]
        verdicts = _verdicts(self.test, blocks, smaller)
        by_attack = {
            attack.name: _attack_result([block.outcomes[number] for block in blocks])
            for number, attack in enumerate(attacks)
        }
        evidence = Evidence(
            model=self.info,
            test=self.test,
            threat=threat,
            attacks=attacks,
            diagnosis=diagnosis,
            predicted=verdicts.predicted,
            robust_images=int(verdicts.robust.sum()),
            source_predicted=source_predicted,
            better_normalisation=self.better_normalisation,
            gradients_misled=any(outcome.gradients_misled for outcome in outcomes),
            unsaved_images=sum(outcome.unsaved_images for outcome in outcomes),
            outside_threat={name: result.outside_threat for name, result in by_attack.items()},
        )
        return Result(
            n=len(self.images),
            threat=threat,
            clean_accuracy=share_of(verdicts.clean),
            robust_accuracy=share_of(verdicts.robust),
            attacks=by_attack,
            per_class=verdicts.per_class(),
            warnings=evaluation_warnings(evidence),
            seed=self.seed,
            seconds=time.perf_counter() - started + sum(block.earlier_seconds for block in own_blocks),
            path=path,
            versions=versions(),
            preprocessing=self.preprocessing,
            verdicts=verdicts,
        )

    def _source_predictions(self, attacker: BlockAttacker) -> Tensor | None:
        """Return the classes that the source gives the first block of images."""
        if attacker.source is None:
            return None
        first_block = next(blocks_of(self.images, self.engine.device))
        return attacker.source.scores(first_block.x).argmax(1).cpu()


def _with_square(attacks: Sequence[Attack]) -> Sequence[Attack]:
    """Return untargeted attacks with one among them that needs no gradient."""
    square = parse_attack("square")
    untargeted = [attack for attack in attacks if not attack.target]
    if not untargeted or any(attack.is_thorough or attack.definition is square.definition for attack in untargeted):
        return attacks
    return [*attacks, square]


def _attack_block(
    attacker: BlockAttacker,
    attacks: Sequence[Attack],
    block: Block,
    smaller: Result | None,
    cache: ResumeCache | None,
    writer: ImageWriter | None,
    progress: Progress,
) -> _AttackedBlock:
    """Run each attack on the block, unless an interrupted command has."""
    rows, x, y = block
    scores = attacker.scores(x, y)
    is_wrong = misclassified(scores, y)
    require_same_mistakes(attacker.engine, x[is_wrong], y[is_wrong])
    is_right = smaller.clean[rows].to(x.device) if smaller else ~is_wrong
    block_key = attacker.resume_key(cache, block, scores) if cache else ""
    is_robust = is_right
    outcomes = []
    earlier_seconds = 0.0
    for attack in attacks:
        withstood = smaller.attacks[attack.name].robust if smaller else None
        to_attack = is_right if withstood is None else withstood[rows].to(x.device)
        key = digest(block_key, attack.name, attack.own_version, to_attack) if cache else ""
        outcome = cache.get(key) if cache else None
        if outcome is not None:
            earlier_seconds += outcome.seconds
            progress.skip(attack, len(x))
        else:
            outcome = _run_attack(attacker, attack, block, to_attack, is_robust, writer, progress)
            if cache:
                cache.put(key, outcome)
        outcomes.append(outcome)
        is_robust = is_robust & ~torch.tensor(outcome.broken, device=x.device)
    margins = -margin(scores, y).cpu()
    return _AttackedBlock(rows, scores.argmax(1).cpu(), margins, is_right.cpu(), outcomes, earlier_seconds)


def _run_attack(
    attacker: BlockAttacker,
    attack: Attack,
    block: Block,
    to_attack: Tensor,
    is_unsaved: Tensor,
    writer: ImageWriter | None,
    progress: Progress,
) -> BlockOutcome:
    """Run one attack. It depends on no earlier block, so it comes out the same after an interruption."""
    rows, x, y = block
    key = (attacker.seed, attack.name, rows.start)
    started = time.perf_counter()
    forward_before, backward_before = attacker.passes()
    with all_seeded(x.device, *key, "compile"):
        attacker = attacker.compiled_if_worthwhile(attack, x[to_attack], y[to_attack])
    with all_seeded(x.device, *key, "model"):
        state = attacker.run(attack, x, y, generator(x.device, *key), skipped=~to_attack, on_start=progress.begin)
        progress.end()
        forward, backward = attacker.passes()
        fooled = state.broken & to_attack
        index = fooled.nonzero()[:, 0]
        answers = dict(zip(index.tolist(), wrong_answers(state, index, y), strict=True))
        outcome = BlockOutcome(
            broken=state.broken.tolist(),
            stages=[state.credits.get(position) for position in range(len(x))],
            answers=[answers.get(position) for position in range(len(x))],
            gradients_misled=state.gradients_misled,
            seconds=time.perf_counter() - started,
            forward_passes=forward - forward_before,
            backward_passes=backward - backward_before,
            outside_threat=state.outside_threat,
        )
        require_same_mistakes(attacker.engine, state.found[fooled], state.y[fooled], state.aimed(margin))
        if writer:
            may_retry = attacker.source is None
            outcome.unsaved_images = writer.write(state, is_unsaved & state.broken, y, rows.start, may_retry)
    return outcome


def _verdicts(test: TestImages, blocks: Sequence[_AttackedBlock], smaller: Result | None) -> ImageVerdicts:
    """Return what broke each image first, at this radius or at a smaller one, and the answer that it drew."""
    predicted = torch.cat([block.predicted for block in blocks])
    if smaller is not None and smaller.verdicts is not None:
        causes = list(smaller.broken_by)
        answers = smaller.verdicts.attacked_predictions.tolist()
    else:
        causes = [None if is_right else CLEAN for block in blocks for is_right in block.is_right.tolist()]
        answers = predicted.tolist()
    for block in blocks:
        for outcome in block.outcomes:
            for position, stage in enumerate(outcome.stages, block.rows.start):
                if causes[position] is None and stage is not None:
                    causes[position] = stage
                    answers[position] = outcome.answers[position - block.rows.start]
    return ImageVerdicts(
        rows=test.rows,
        sources=test.sources,
        digests=image_digests(test),
        labels=test.images.labels.cpu(),
        predicted=predicted,
        attacked_predictions=torch.tensor(answers),
        margins=torch.cat([block.margins for block in blocks]),
        broken_by=causes,
        class_names=test.images.class_names,
    )


def _attack_result(outcomes: Sequence[BlockOutcome]) -> AttackResult:
    robust = ~torch.tensor([broken for outcome in outcomes for broken in outcome.broken])
    return AttackResult(
        robust_accuracy=share_of(robust),
        seconds=sum(outcome.seconds for outcome in outcomes),
        forward_passes=sum(outcome.forward_passes for outcome in outcomes),
        backward_passes=sum(outcome.backward_passes for outcome in outcomes),
        outside_threat=sum(outcome.outside_threat for outcome in outcomes),
        robust=robust,
    )
