"""How far an evaluation has come, counted in passes through the model, since one block can take many minutes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from toughen.attacks import Attack, AttackState
from toughen.engine import Engine
from toughen.threats import Threat

_SECONDS_BETWEEN_REPORTS = 0.5  # each makes the host wait for a GPU
_OVERRUN = 0.15  # at least this share of the passes that an unbroken image has had is still to come


@dataclass
class _Work:
    """One attack's work on all blocks."""

    passes_per_unbroken_image: int
    waiting_images: float
    begun_images: int = 0
    passes: int = 0

    def passes_left(self, left_in_block: float) -> float:
        """Return the passes to come, if the waiting images cost as much as those that were begun."""
        if self.begun_images == 0:
            return self.waiting_images * self.passes_per_unbroken_image
        return left_in_block + self.waiting_images * (self.passes + left_in_block) / self.begun_images


class Progress:
    """Estimates the share of the work that is done. It assumes that no further image of a block will break.

    Args:
        attacks: Each runs on every block.
        threat: What they may do.
        images: How many this process attacks.
        advance: Is given each change of that share.
    """

    def __init__(
        self, attacks: Sequence[Attack], threat: Threat, images: float, advance: Callable[[float], None]
    ) -> None:
        self._work = {attack.name: _Work(attack.expected_passes(threat), images) for attack in attacks}
        self._advance = advance
        self._running: tuple[_Work, AttackState] | None = None
        self._passes_per_image = 0.0  # that the running attack's unbroken images have had
        self._passes = 0
        self._passes_at_report = 0
        self._reported_share = 0.0
        self._reported_at = time.monotonic()

    @contextmanager
    def following(self, engines: Sequence[Engine]) -> Iterator[None]:
        """Count the passes of these engines."""
        with ExitStack() as stack:
            for engine in engines:
                stack.enter_context(engine.passes.heard_by(self._count))
            yield

    def begin(self, attack: Attack, state: AttackState) -> None:
        """Note that the attack starts on a block."""
        work = self._work[attack.name]
        work.passes_per_unbroken_image = attack.expected_passes(state.threat) * (attack.eot or state.engine.draws)
        work.waiting_images -= len(state.x)
        work.begun_images += len(state.x)
        self._running = (work, state)
        self._passes_per_image = 0.0
        self._passes_at_report = self._passes

    def end(self) -> None:
        """Note that the attack which was begun is over."""
        self._running = None

    def skip(self, attack: Attack, images: int) -> None:
        """Note that an interrupted command has attacked a block already."""
        self._work[attack.name].waiting_images -= images

    def _count(self, passes: int) -> None:
        self._passes += passes
        if self._running is not None:
            self._running[0].passes += passes
        if time.monotonic() - self._reported_at < _SECONDS_BETWEEN_REPORTS:
            return
        share = self._passes / (self._passes + self._passes_left())
        self._advance(share - self._reported_share)
        self._reported_share = share
        self._reported_at = time.monotonic()
        self._passes_at_report = self._passes

    def _passes_left(self) -> float:
        running = None
        left_in_block = 0.0
        if self._running is not None:
            running, state = self._running
            unbroken = max(len(state.standing()), 1)
            self._passes_per_image += (self._passes - self._passes_at_report) / unbroken
            usual = running.passes_per_unbroken_image - self._passes_per_image
            left_in_block = unbroken * max(usual, _OVERRUN * self._passes_per_image)
        left = sum(work.passes_left(left_in_block if work is running else 0) for work in self._work.values())
        return max(left, 1)  # the ranks' blocks are not quite equal
