"""What the scores say, in plain words. Runs are compared only with those that were tested alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from toughen.analysis import CenterDistance, Score
from toughen.evaluation.result import wilson_interval
from toughen.reports.figures import Entry
from toughen.reports.measuring import data_label
from toughen.tables import Heading, Row, Table, Value

_THOROUGH = {"cascade", "autoattack"}


@dataclass
class Finding:
    entry: Entry
    scores: list[Score]  # one for each seed

    @property
    def clean(self) -> float:
        return fmean(score.clean_accuracy for score in self.scores)

    @property
    def robust(self) -> float:
        return fmean(score.robust_accuracy for score in self.scores)

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.robust, self.scores[0].n)

    @property
    def reach(self) -> tuple[float, float]:
        """The interval, widened to take in every seed."""
        figures = [*self.interval, *(score.robust_accuracy for score in self.scores)]
        return min(figures), max(figures)

    @property
    def has_learned(self) -> bool:
        """A constant model is as robust as its class is common, which can be more than any useful one is."""
        score = self.scores[0]
        commonest = max(it.n for it in score.classes) / score.n
        return len(score.classes) == 1 or self.clean > commonest + 0.02 * (1 - commonest)

    @property
    def warnings(self) -> list[str]:
        runs = [self.entry.run, *self.entry.other_seeds]
        warnings = [warning for score in self.scores for warning in score.warnings]
        warnings += [line["warning"] for run in runs for line in run.history if "warning" in line]
        warnings += ["Training has not finished, so these figures will change."] * (not runs[0].facts.finished)
        warnings += ["It does no better than always naming the commonest class."] * (not self.has_learned)
        return list(dict.fromkeys(warnings))


@dataclass
class Group:
    """Runs with the same test images, threat and attacks, in the order given."""

    findings: list[Finding]

    @property
    def score(self) -> Score:
        return self.findings[0].scores[0]

    @property
    def data(self) -> str:
        run = self.findings[0].entry.run
        return data_label(run.other_data or run.config["data"])

    @property
    def title(self) -> str:
        shape = "x".join(map(str, self.findings[0].entry.run.facts.shape[1:]))
        attacks = " and ".join(self.score.attacks)
        return f"{self.data}, {self.score.n:,} test images of {shape}, {attacks} at {self.score.threat}"

    @property
    def ranked(self) -> list[Finding]:
        return sorted(self.findings, key=lambda it: (it.has_learned, it.robust, it.clean), reverse=True)

    @property
    def warnings(self) -> list[str]:
        if _THOROUGH & self.score.attacks.keys():
            return []
        return [
            "Neither cascade nor autoattack was run. They usually leave less, so these figures may be too high."
        ]

    def statement(self) -> str:
        best, *others = self.ranked
        seeds = f" These are means of {len(best.scores)} seeds." * (len(best.scores) > 1)
        low, high = best.interval
        text = (
            f"The model “{best.entry.name}” gets {best.clean:.1%} of {self.score.n:,} clean test images right, and "
            f"{best.robust:.1%} (95% interval {low:.1%} to {high:.1%}) when an attacker may "
            f"{self.score.threat.describe()}."
        )
        return text + seeds + (_lead(best, others) if others and best.has_learned else "")

    def table(self) -> Table:
        attacks = list(self.score.attacks)
        titles = ["Clean", *(attacks if attacks[1:] else []), "Robust", "Weakest class"]
        headings = [Heading(title, 1, percent=True) for title in titles]
        costs = (("CCD, PGD-20", 2), ("Backward passes", 1), ("Seconds an epoch", 1))
        headings += [Heading(title, decimals, cost=True) for title, decimals in costs]
        rows = [Row(it.entry.name, _values(it), len(it.scores), {}) for it in self.findings]
        notes = [
            "Robust means right when clean and under every attack. The weakest class is the least robust one. "
            "Backward passes are the training attack's steps for each image. Seconds compare only on one machine."
        ]
        return Table("Comparison", "", headings, rows, notes)


def _lead(best: Finding, others: Sequence[Finding]) -> str:
    close = [f"“{it.entry.name}”" for it in others if it.has_learned and it.reach[1] >= best.reach[0]]
    if not close:
        return " No other model here comes within its interval." * all(it.has_learned for it in others)
    named = (
        " and ".join(filter(None, [", ".join(close[:-1]), close[-1]])) if len(close) < 5 else f"{len(close)} others"
    )
    return f" This test cannot separate it from {named}."


def _values(finding: Finding) -> list[Value]:
    entry, columns = finding.entry, []
    for score, run in zip(finding.scores, [entry.run, *entry.other_seeds], strict=True):
        each = list(score.attacks.values()) if len(score.attacks) > 1 else []
        shares = [
            score.clean_accuracy,
            *each,
            score.robust_accuracy,
            min(it.robust_accuracy for it in score.classes),
        ]
        distance = run.kept(entry.question("ccd-adversarial"))
        columns.append(
            [
                *(100 * share for share in shares),
                distance.mean if isinstance(distance, CenterDistance) else None,
                fmean(line["backward_passes"] for line in run.history),
                median(line["seconds"] for line in run.history),
            ]
        )
    return [Value(tuple(it for it in samples if it is not None)) for samples in zip(*columns, strict=True)]


def alike(entries: Sequence[Entry]) -> list[Group]:
    """Those that have a score. Other seeds count if they have one too, on the same images."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for entry in entries:
        first, *others = (run.kept(entry.headline) for run in (entry.run, *entry.other_seeds))
        if isinstance(first, Score):
            pairs = zip(entry.other_seeds, others, strict=True)
            seeds = [(run, it) for run, it in pairs if isinstance(it, Score) and it.images == first.images]
            scored = Entry(entry.name, entry.run, entry.headline, [run for run, _ in seeds])
            groups[first.images, first.threat, *first.attacks].append(
                Finding(scored, [first, *(it for _, it in seeds)])
            )
    return [Group(findings) for findings in groups.values()]
