"""What the scores say, in plain words. Runs are compared only with those that were tested alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from toughen.analysis import CenterDistance
from toughen.evaluation import Result, has_learned, wilson_interval
from toughen.reports.figures import Entry
from toughen.reports.measured import Measured
from toughen.reports.measurement import data_label
from toughen.reports.outcomes import Outcomes
from toughen.tables import Heading, Row, Table, Value

_MOST_NAMED_RIVALS = 4
_TABLE_NOTE = (
    "Robust means right when clean and under every attack. The weakest class is the least robust one. "
    "Backward passes are the training attack's steps for each image. Seconds compare only on one machine."
)


@dataclass
class ScoredEntry:
    """An entry with the run and the score of each of its seeds."""

    entry: Entry
    runs: list[Measured]
    scores: list[Result]

    @property
    def score(self) -> Result:
        """The first seed's score."""
        return self.scores[0]

    @property
    def verdicts(self) -> list[bool]:
        """Whether each image is robust in the first seed's score. It is empty if that was not kept."""
        return self.runs[0].verdicts(self.entry.headline) or []

    @property
    def outcomes(self) -> Outcomes | None:
        """What else the first seed has kept of single images."""
        return self.runs[0].outcomes(self.entry.headline)

    @property
    def clean(self) -> float:
        """The mean clean accuracy."""
        return fmean(score.clean_accuracy for score in self.scores)

    @property
    def robust(self) -> float:
        """The mean robust accuracy."""
        return fmean(score.robust_accuracy for score in self.scores)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the mean robust accuracy, for the sampling of the images."""
        return wilson_interval(self.robust, self.score.n)

    @property
    def widened_interval(self) -> tuple[float, float]:
        """The interval, widened to take in every seed."""
        figures = [*self.interval, *(score.robust_accuracy for score in self.scores)]
        return min(figures), max(figures)

    @property
    def has_learned(self) -> bool:
        """Whether every seed has learned. A constant one can be more robust than any useful model."""
        return all(has_learned(score.warnings) for score in self.scores)

    @property
    def warnings(self) -> list[str]:
        """The warnings of all seeds, each once."""
        return list(dict.fromkeys(warning for score in self.scores for warning in score.warnings))


@dataclass
class Comparison:
    """Entries with the same test images, threat and attacks, in the order given."""

    members: list[ScoredEntry]

    @property
    def first_score(self) -> Result:
        """A score that stands for the conditions of all."""
        return self.members[0].score

    @property
    def title(self) -> str:
        """The data, the attacks and the threat."""
        run = self.members[0].entry.run
        score = self.first_score
        data = data_label(run.other_data or run.config["data"])
        attacks = " and ".join(score.attacks)
        return f"{data}, {score.n:,} test images of {run.image_size}, {attacks} at {score.threat}"

    @property
    def ranked(self) -> list[ScoredEntry]:
        """The members, most robust first. Those that have not learned come last."""
        return sorted(
            self.members, key=lambda member: (member.has_learned, member.robust, member.clean), reverse=True
        )

    @property
    def shared_warnings(self) -> list[str]:
        """The warnings that every member has, which the page shows once."""
        first, *others = self.members
        return [warning for warning in first.warnings if all(warning in other.warnings for other in others)]

    def statement(self) -> str:
        """Return the finding in a few sentences."""
        best = self.ranked[0]
        score = self.first_score
        low, high = best.interval
        text = (
            f"The model “{best.entry.name}” gets {best.clean:.1%} of {score.n:,} clean test images right, and "
            f"{best.robust:.1%} (95% interval {low:.1%} to {high:.1%}) when an attacker may "
            f"{score.threat.describe()}."
        )
        if len(best.scores) > 1:
            text += f" These are means of {len(best.scores)} seeds."
        return text + self.describe_lead()

    def describe_lead(self) -> str:
        """Return a sentence, after a space, on whether the most robust member is clearly so, or else nothing."""
        best, *others = self.ranked
        return _describe_lead(best, others) if others and best.has_learned else ""

    def table(self) -> Table:
        """Return a row of accuracies and costs for each member."""
        titles = ["Clean", *_attacks_with_columns(self.first_score), "Robust", "Weakest class"]
        headings = [Heading(title, 1, percent=True) for title in titles]
        headings += [
            Heading("CCD, PGD-20", 2, cost=True),
            Heading("Backward passes", 1, cost=True),
            Heading("Seconds an epoch", 1, cost=True),
        ]
        rows = [
            Row(member.entry.name, _row_values(member), len(member.scores), {}, has_learned=member.has_learned)
            for member in self.members
        ]
        return Table("Comparison", "", headings, rows, [_TABLE_NOTE])


def comparisons_of(entries: Sequence[Entry]) -> list[Comparison]:
    """Group the entries that have a score. Another seed counts if it has one too, on the same images."""
    groups: dict[object, list[ScoredEntry]] = defaultdict(list)
    for entry in entries:
        images = entry.run.images_of(entry.headline)
        if images is None:
            continue
        member = ScoredEntry(entry, runs=[], scores=[])
        for run in (entry.run, *entry.other_seeds):
            score = run.kept(entry.headline)
            if isinstance(score, Result) and run.images_of(entry.headline) == images:
                member.runs.append(run)
                member.scores.append(score)
        first = member.score
        groups[images, first.n, first.threat, *first.attacks].append(member)
    return [Comparison(members) for members in groups.values()]


def why_apart(comparisons: Sequence[Comparison]) -> str:
    """Return why there are several groups, and what would make them one."""
    if len({comparison.members[0].entry.run.image_size for comparison in comparisons}) > 1:
        cause = "at different image sizes"
        remedy = "give them one size; --image-size sets that of a model that is not a run"
    elif len({comparison.first_score.threat for comparison in comparisons}) > 1:
        cause = "under different threats"
        remedy = "give the report one --norm and --eps"
    else:
        cause = "on different images or classes, or with different attacks"
        remedy = "give the report one --data, whose classes they all have"
    return (
        f"These models were tested {cause}. They stand in {len(comparisons)} groups, and figures compare only "
        f"within one. To compare them all, {remedy}."
    )


def _describe_lead(best: ScoredEntry, others: Sequence[ScoredEntry]) -> str:
    lowest = best.widened_interval[0]
    rivals = [
        f"“{other.entry.name}”" for other in others if other.has_learned and other.widened_interval[1] >= lowest
    ]
    if rivals:
        return f" This test cannot separate it from {_listed(rivals)}."
    if all(other.has_learned for other in others):
        return " No other model here comes within its interval."
    return ""


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED_RIVALS:
        return f"{len(names)} others"
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _attacks_with_columns(score: Result) -> list[str]:
    """Return the attacks to show one by one. A single one would repeat the robust accuracy."""
    return list(score.attacks) if len(score.attacks) > 1 else []


def _row_values(member: ScoredEntry) -> list[Value]:
    seeds = [_seed_figures(member.entry, run, score) for run, score in zip(member.runs, member.scores, strict=True)]
    values = []
    for column in zip(*seeds, strict=True):
        values.append(Value(tuple(figure for figure in column if figure is not None)))
    return values


def _seed_figures(entry: Entry, run: Measured, score: Result) -> list[float | None]:
    """Return one seed's figure for each column of `Comparison.table`."""
    accuracies = [
        score.clean_accuracy,
        *(score.attacks[name].robust_accuracy for name in _attacks_with_columns(score)),
        score.robust_accuracy,
        min(figures.robust_accuracy for figures in score.per_class.values()),
    ]
    distance = run.kept(entry.measurement("ccd-adversarial"))
    return [
        *(100 * accuracy for accuracy in accuracies),
        distance.mean if isinstance(distance, CenterDistance) else None,
        fmean(line["backward_passes"] for line in run.history) if run.history else None,
        median(line["seconds"] for line in run.history) if run.history else None,
    ]
