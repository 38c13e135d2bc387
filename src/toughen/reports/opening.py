"""The first part of a report, for a reader who knows nothing of attacks. It shows what the entries have kept."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from toughen.analysis import Everyday, Photo, Thumbnails
from toughen.audit import Step, Verdict, plain_accuracies, plain_sentence
from toughen.evaluation import ClassResult, Difference, ImageResult, paired_difference
from toughen.reports.measurement import Measurement
from toughen.reports.summary import Comparison, ScoredEntry

_WEAKEST_CLASSES = 5
_LEAST_SMOOTH_SIDE = 64


class Card(NamedTuple):
    """One model's verdict, beside what an attack does to the photo."""

    member: ScoredEntry
    role: str  # "Before hardening", "After hardening", or nothing
    verdict: Verdict
    clean: float
    robust: float
    photo: Photo | None


class ChosenPhoto(NamedTuple):
    """A test image, and how many fare as it does."""

    position: int
    alike: int
    withstands: tuple[bool, ...]  # for each featured model


@dataclass
class Opening:
    """What a comparison comes to, in plain words."""

    number: int  # among the page's
    comparison: Comparison
    detailed: list[ScoredEntry]  # the members that have analyses

    # Who is shown

    @property
    def has_ranking(self) -> bool:
        """Whether there are more members than cards."""
        return len(self.comparison.members) > 2

    @cached_property
    def before_and_after(self) -> tuple[ScoredEntry, ScoredEntry] | None:
        """The two members, if one is hardened and the other is not."""
        members = self.comparison.members
        hardened = [member for member in members if member.entry.run.hardened_against]
        if len(members) != 2 or len(hardened) != 1 or not all(member.outcomes for member in members):
            return None
        [before] = [member for member in members if member is not hardened[0]]
        return before, hardened[0]

    @cached_property
    def subject(self) -> ScoredEntry:
        """The member that the advice is for: the hardened one of two, or else the most robust."""
        return self.before_and_after[1] if self.before_and_after else self.comparison.ranked[0]

    @cached_property
    def featured(self) -> list[ScoredEntry]:
        """The members that get a card. Of more than two, they are the least and the most robust."""
        if not self.has_ranking:
            return list(self.before_and_after or self.comparison.members)
        learned = [member for member in self.comparison.ranked if member.has_learned]
        return [learned[-1], learned[0]] if len(learned) > 1 else [self.subject]

    @property
    def columns(self) -> list[ScoredEntry]:
        """The members that the tables show."""
        return self.detailed if self.has_ranking and self.detailed else self.featured

    def column_title(self, member: ScoredEntry) -> str:
        """Return what a table calls a member."""
        if self.before_and_after is None:
            return member.entry.name
        return "After hardening" if member is self.subject else "Before hardening"

    @cached_property
    def cards(self) -> list[Card]:
        roles = ["Before hardening", "After hardening"] if self.before_and_after else ["", ""]
        if self.has_ranking and len(self.featured) == 2:
            roles = ["Least robust", "Most robust"]
        return [
            Card(
                member,
                role,
                Verdict.of(member.score),
                *plain_accuracies(member.score),
                _kept(member, "photo", Photo),
            )
            for member, role in zip(self.featured, roles, strict=False)
        ]

    # The verdict

    @property
    def heading(self) -> str:
        """The finding in one line."""
        if self.before_and_after:
            return self._effect_of_hardening(*self.cards)
        name = f"“{self.subject.entry.name}”"
        verdict = Verdict.of(self.subject.score)
        count = len(self.comparison.members)
        if count == 1:
            return f"The model {name} {verdict.predicate}."
        return f"Of these {count} models, {name} ranks first. It {verdict.predicate}."

    @property
    def lead(self) -> str:
        """The sentences under the heading."""
        if not self.before_and_after:
            return plain_sentence(self.subject.score) + self.comparison.describe_lead()
        before, after = self.cards
        if not (before.verdict.has_figures and after.verdict.has_figures):
            return "The warnings below say why."
        change = self._difference(clean=True)
        figures = f"from {whole_percent(before.clean)} to {whole_percent(after.clean)}"
        if change.high < 0:
            text = f"The price: on ordinary images, accuracy fell {figures}."
        elif change.low > 0:
            text = f"On ordinary images, accuracy rose {figures}."
        else:
            text = f"On ordinary images, accuracy went {figures}, which is no clear change."
        return f"{text} The hardened model {after.verdict.predicate}."

    def _effect_of_hardening(self, before: Card, after: Card) -> str:
        if not (before.verdict.has_figures and after.verdict.has_figures):
            return "This test cannot show that hardening helped."
        figures = f"from {whole_percent(before.robust)} to {whole_percent(after.robust)}"
        change = self._difference(clean=False)
        if change.high < 0:
            return f"Hardening did harm: accuracy under attack fell {figures}."
        if change.low <= 0:
            return f"Hardening made no clear difference: accuracy under attack went {figures}."
        if after.verdict is Verdict.UNCONFIRMED:
            return f"Hardening may have helped: accuracy under a weak attack rose {figures}."
        return f"Hardening helped: accuracy under attack rose {figures}."

    def _difference(self, clean: bool) -> Difference:
        """Return the change in the cards' accuracy, image by image."""
        before, after = (_weighted_verdicts(member, clean) for member in self.featured)
        return paired_difference(after, before)

    @property
    def test_images(self) -> int:
        """How many test images there are. The scores may be of a sample."""
        outcomes = self.subject.outcomes
        return outcomes.test_images if outcomes else self.subject.score.n

    # The pictures

    @property
    def has_small_images(self) -> bool:
        """Whether the images are so small that they are best shown as blocks of pixels."""
        preprocessing = self.subject.score.preprocessing
        return preprocessing is not None and preprocessing.width < _LEAST_SMOOTH_SIDE

    @cached_property
    def chosen_photo(self) -> ChosenPhoto | None:
        """The first image with the commonest fate among those that are right when clean and fool some model.

        Where hardening has clearly helped, it is one that only the hardened model withstands.
        """
        fates: dict[int, tuple[bool, ...]] = {}
        rows = []
        for member in self.featured:
            if member.outcomes is None:
                return None
            rows.append(zip(member.outcomes.clean, member.verdicts, strict=True))
        for position, pairs in enumerate(zip(*rows, strict=True)):
            if all(is_right for is_right, _ in pairs):
                fates[position] = tuple(is_robust for _, is_robust in pairs)
        if not fates:
            return None
        counts = Counter(fates.values())
        fate = max(counts, key=lambda fate: (not all(fate), counts[fate]))
        if self.before_and_after and counts[False, True] and self._difference(clean=False).low > 0:
            fate = (False, True)
        return ChosenPhoto(next(position for position in fates if fates[position] == fate), counts[fate], fate)

    def choose_pictures(self) -> None:
        """Add the photo and the weakest images to the entries' measurements. It needs their scores."""
        if self.chosen_photo is not None:
            for member in self.featured:
                _show(member, "photo", (self.chosen_photo.position,))
        outcomes = self.subject.outcomes
        if outcomes and outcomes.weakest:
            _show(self.subject, "thumbnails", tuple(image.position for image in outcomes.weakest))

    @property
    def weakest_images(self) -> list[tuple[ImageResult, str]]:
        """The subject's weakest images, each with its picture."""
        thumbnails = _kept(self.subject, "thumbnails", Thumbnails)
        if thumbnails is None or self.subject.outcomes is None:
            return []
        return list(zip(self.subject.outcomes.weakest, thumbnails.images, strict=True))

    # The tables

    @property
    def weakest_classes(self) -> dict[str, list[ClassResult]]:
        """The subject's weakest classes, with each column's figures. Two models may spell a class differently."""
        names = list(self.subject.score.per_class)
        return {
            name: [list(member.score.per_class.values())[names.index(name)] for member in self.columns]
            for name in self.subject.score.weakest_classes[:_WEAKEST_CLASSES]
        }

    @property
    def everyday(self) -> list[tuple[ScoredEntry, Everyday]]:
        """The figures under everyday threats. A constant model's would look good, so they are left out."""
        results = [(member, _kept(member, "everyday", Everyday)) for member in self.columns if member.has_learned]
        return [(member, result) for member, result in results if result is not None]

    @cached_property
    def steps(self) -> list[Step]:
        """What to do next with the subject, most urgent first."""
        everyday = _kept(self.subject, "everyday", Everyday)
        kept_shares = {}
        if everyday is not None and everyday.clean_accuracy > 0:
            kept_shares = {one.threat: one.robust_accuracy / everyday.clean_accuracy for one in everyday.figures}
        return self.subject.entry.advisor.steps_after_report(self.subject.score, kept_shares)


def whole_percent(share: float) -> str:
    """Return a share as in "41%". It says 0% or 100% only if that is exact."""
    text = f"{share:.0%}"
    if text == "0%" and share > 0:
        return "<1%"
    return ">99%" if text == "100%" and share < 1 else text


def _kept[T](member: ScoredEntry, kind: str, result_type: type[T]) -> T | None:
    measurement = member.entry.chosen.get(kind)
    result = None if measurement is None else member.entry.run.kept(measurement)
    return result if isinstance(result, result_type) else None


def _show(member: ScoredEntry, kind: str, positions: tuple[int, ...]) -> None:
    headline = member.entry.headline
    member.entry.chosen[kind] = Measurement(kind, "", headline.threat, images=headline.images, positions=positions)


def _weighted_verdicts(member: ScoredEntry, clean: bool) -> list[float]:
    """Return a number for each image, whose mean is the accuracy on the member's card."""
    outcomes = member.outcomes
    assert outcomes is not None, "only scores that have them are paired"
    verdicts = outcomes.clean if clean else member.verdicts
    if not member.score.has_uneven_classes:
        return list(map(float, verdicts))
    sizes = Counter(outcomes.labels)
    weights = {label: len(verdicts) / (len(sizes) * size) for label, size in sizes.items()}
    return [verdict * weights[label] for verdict, label in zip(verdicts, outcomes.labels, strict=True)]
