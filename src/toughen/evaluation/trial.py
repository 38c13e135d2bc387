"""One evaluation command: it resumes if it was interrupted, and its ranks share the images."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from toughen.attacks import Attack
from toughen.data import ImageSet
from toughen.engine import Engine
from toughen.evaluation.evaluator import assess
from toughen.evaluation.result import Result
from toughen.evaluation.resume import Journal
from toughen.evaluation.save_images import Gallery
from toughen.evaluation.subject import Subject
from toughen.threats import Threat
from toughen.utils.distributed import Ranks
from toughen.utils.progress import say


class Trial:
    def __init__(
        self,
        subject: Subject,
        images: ImageSet,
        engine: Engine,
        source: Engine | None,
        seed: int,
        save: str | PathLike[str] | None,
        ranks: Ranks,
        progress: bool,
    ) -> None:
        self.subject, self.images, self._engine, self._source = subject, images, engine, source
        self._seed, self._ranks, self._progress = seed, ranks, progress
        self._save = None if save is None else Path(save).expanduser().resolve()
        self._journals: list[Journal] = []
        if ranks.count > 1:
            ranks.require_same("images", images.fingerprint())

    def assess(self, attacks: Sequence[Attack], threat: Threat, smaller: Result | None = None) -> Result:
        engines, names = [it for it in (self._engine, self._source) if it], [attack.name for attack in attacks]
        journal = Journal(engines, self._seed, threat, names, self._save, self.images.labels)
        self._ranks.require_same("models or settings", journal.name)
        self._journals.append(journal)
        if self._save and not any(self._ranks.gathered(any(self._save.glob("*.png")))):
            journal.end()  # whatever it has saved is gone
        if resumes := any(self._ranks.gathered(journal.resumes)):
            say(f"Resuming the evaluation at {threat}.", self._progress)
        gallery = Gallery(self._save, self.images.shape[0], resumes) if self._save else None
        self._ranks.gathered(None)  # no rank writes before all have looked
        journal.begin()
        result = assess(
            *(self._engine, self.images, attacks, threat, self._seed),
            source=self._source,
            smaller=smaller,
            gallery=gallery,
            progress=self._progress,
            ranks=self._ranks,
            journal=journal,
        )
        result.warnings += self.subject.warnings
        return result

    def end(self) -> None:
        for journal in self._journals:
            journal.end()
