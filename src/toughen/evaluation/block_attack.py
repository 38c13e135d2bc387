"""One attack on one block of images, with all that can go around it: a target, a source model, ILA."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.attacks import Attack, AttackState, intermediate_level, log_odds
from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.evaluation.compiling import engine_for_attack
from toughen.evaluation.full_device import in_parts_that_fit
from toughen.evaluation.resume import ResumeCache
from toughen.models import digest
from toughen.threats import Threat
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.random import all_seeded

_BLOCK_VALUES = 512 * 3 * 32 * 32
_LEAST_BLOCK_IMAGES = 64
_MOST_BLOCK_IMAGES = 1024
_GPU_BLOCK_FACTOR = 10  # the last few images of a block keep a GPU busy as long as many do
_MOST_GPU_BLOCK_VALUES = 256 * 3 * 224 * 224  # 150 MB, of which an attack holds up to 35 copies
_LEAST_GPU_BLOCK_IMAGES = 16


class Block(NamedTuple):
    """Images that are attacked together, on the device. Blocks keep memory from growing with the data."""

    rows: slice
    x: Tensor
    y: Tensor


def block_size(images: ImageSet, device: torch.device) -> int:
    """Return how many of these images make a block. Ranks must agree on it, whatever memory their GPUs have."""
    values = math.prod(images.shape)
    size = min(max(_BLOCK_VALUES // values, _LEAST_BLOCK_IMAGES), _MOST_BLOCK_IMAGES)
    if device.type == "cpu":
        return size
    return min(size * _GPU_BLOCK_FACTOR, max(_MOST_GPU_BLOCK_VALUES // values, _LEAST_GPU_BLOCK_IMAGES))


def blocks_of(images: ImageSet, device: torch.device, ranks: Ranks | None = None) -> Iterator[Block]:
    """Yield this rank's blocks. Each rank gets as many, so that all finish at about the same time."""
    ranks = ranks or Ranks()
    size = block_size(images, device)
    if ranks.count > 1:
        blocks_a_rank = math.ceil(len(images) / (size * ranks.count))
        size = math.ceil(len(images) / (blocks_a_rank * ranks.count))
    for start in range(0, len(images), size)[ranks.rank :: ranks.count]:
        block = images[start : start + size].to(device)
        yield Block(slice(start, start + len(block)), block.pixels(), block.labels)


def wrong_answers(state: AttackState, index: Tensor, labels: Tensor) -> list[int]:
    """Return the class that the model takes each adversarial image `state.found[index]` for.

    The true class is ruled out, since a random model need not make its mistake again.
    """
    if len(index) == 0:
        return []
    scores = state.engine.scores(state.found[index])
    return scores.scatter(1, labels[index, None], -torch.inf).argmax(1).tolist()


@dataclass(frozen=True)
class BlockAttacker:
    """Runs attacks on a model, or on a source model in its place."""

    engine: Engine  # gives the verdicts
    source: Engine | None  # if set, the attack sees this model alone
    threat: Threat
    seed: int
    tie_ranges: tuple[tuple[float, float], ...] = ()  # each attack runs again with the logits clamped to each
    blocks: float = 1  # how many this process attacks

    @property
    def engines(self) -> list[Engine]:
        """The engine under test, and the source if there is one."""
        return [self.engine, self.source] if self.source else [self.engine]

    def compiled_if_worthwhile(self, attack: Attack, x: Tensor, y: Tensor) -> BlockAttacker:
        """Return an attacker that searches with compiled code, if `attack` on blocks like this one repays that."""
        if self.source is not None:
            return replace(self, source=engine_for_attack(self.source, attack, self.threat, x, y, self.blocks))
        return replace(self, engine=engine_for_attack(self.engine, attack, self.threat, x, y, self.blocks))

    def scores(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the model's scores.

        A random model makes the same draw whenever a block with these labels comes. Otherwise each further attack
        would be another chance to lose by luck. Each image gets a draw of its own, as some models make one for a
        whole batch.
        """
        with all_seeded(x.device, self.seed, "verdict", y.tolist()):
            if self.engine.draws > 1:
                return torch.cat([self.engine.scores(image) for image in x.split(1)])
            return self.engine.scores(x)

    def passes(self) -> tuple[int, int]:
        """Return the forward and the backward passes so far, counted for each image, through both models."""
        engines = self.engines
        return sum(engine.passes.forward for engine in engines), sum(engine.passes.backward for engine in engines)

    def resume_key(self, cache: ResumeCache, block: Block, scores: Tensor) -> str:
        """Return a hash of the block, its `scores` and how it is searched: the backend, and a few gradients."""
        rows, x, y = block
        engine = self.source or self.engine
        key = digest(engine.describe(), self.engine.draws, rows.start, x, y, scores)
        if not self.threat.kind.uses_gradients:
            return key
        with all_seeded(x.device, self.seed, "signature"):
            gradient = engine.gradient(x[:4], log_odds, y[:4]).gradient
        return cache.key_with_gradient(key, gradient)

    def run(
        self,
        attack: Attack,
        x: Tensor,
        y: Tensor,
        generator: torch.Generator,
        *,
        skipped: Tensor | None = None,
        target: Tensor | None = None,
        stop_early: bool = True,
        on_start: Callable[[Attack, AttackState], None] | None = None,
    ) -> AttackState:
        """Attack the images `x` with the labels `y`, and return the attack's final state.

        Args:
            attack: It must suit the threat.
            x: Clean images.
            y: Their true classes.
            generator: For the attack's random draws.
            skipped: Marks the images that count as broken already.
            target: A class for each image, which is then the only one that counts as success.
            stop_early: False when the adversarial images are wanted, and not just the verdicts.
            on_start: Is given the attack and its state, before the search begins.
        """
        attack.require_fit(self.threat, target is not None)
        if target is None and attack.target:
            target = self._targets(attack.target, x, y, generator)
        is_targeted = target is not None
        goal = y if target is None else target
        state = AttackState(
            self.engine, x, goal, self.threat, generator, is_targeted, stop_early, stage=attack.name
        )
        if skipped is not None:
            state.broken |= skipped
        # An image of the target class has nowhere to go, and is not broken by staying where it is.
        exempt = ~state.broken & (goal == y) & is_targeted
        state.broken |= exempt
        if on_start is not None:
            on_start(attack, state)
        is_direct = self.source is None and attack.ila is None
        in_parts_that_fit(partial(self._attack_directly if is_direct else self._craft_then_judge, attack), state)
        state.conclude(partial(self.scores, y=y))
        state.broken &= ~exempt
        return state

    def _attack_directly(self, attack: Attack, state: AttackState) -> None:
        attack(state)
        if attack.own is not None:  # it runs the module itself, so it would only do the same again
            return
        engine = state.engine
        for logit_range in self.tie_ranges:
            state.engine = engine.using(logit_range=logit_range)
            attack(state)
        state.engine = engine

    def _craft_then_judge(self, attack: Attack, state: AttackState) -> None:
        """Run the attack to its end without asking the model under test, which then judges only the outcome."""
        index = state.standing()
        if len(index) == 0:
            return
        crafting = replace(state, engine=self.source or self.engine, stop_early=False)
        crafting.broken |= state.broken
        attack(crafting)
        state.outside_threat += crafting.outside_threat
        candidates = crafting.found[index]
        if attack.ila is not None:
            candidates = intermediate_level(crafting, index, candidates, attack.ila)
        state.judge(index, candidates)

    def _targets(self, rule: str, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        classes = self.engine.classes
        if rule == "random":
            return (y + torch.randint(1, classes, y.shape, generator=generator, device=y.device)) % classes
        if rule == "least-likely":
            logits = (self.source or self.engine).logits(x)
            return logits.scatter(1, y[:, None], torch.inf).argmin(1)
        if int(rule) >= classes:
            raise ToughenError(f"The target {rule} is out of range; the model's classes are 0 to {classes - 1}.")
        return torch.full_like(y, int(rule))
