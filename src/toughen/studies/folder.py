"""A study's folder, and which of the runs in it are the ones that the study asks for."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from os import PathLike
from pathlib import Path

from toughen.runs import RunFolder, read_kept, write_kept
from toughen.studies.run_spec import RunSpec, part_settings
from toughen.training import changed_code, record_code
from toughen.utils.atomic_io import locked
from toughen.utils.errors import ToughenError
from toughen.utils.settings import flatten

_MARKER = "study.json"
_LOCK = ".lock"
_RUNS = "runs"


class StudyFolder:
    """The `--out` folder. It keeps a run for each version of the user's own code: NAME, NAME-v2 and so on."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.outdated: dict[str, list[str]] = {}  # by a new run's name, why the earlier ones do not count

    def run(self, spec: RunSpec) -> RunFolder:
        """Return the folder of a run that `locate` has returned."""
        return self._run_named(spec.name)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder. It may hold other studies, but nothing else, which the tables might overwrite."""
        others = {path.name for path in self.path.glob("*")} - {_LOCK, _RUNS}
        if self.path.is_file() or (others and not read_kept(self.path / _MARKER)):
            raise ToughenError(f"{self.path} already holds other files; choose a new folder for --out.")
        with locked(self.path / _LOCK, "Another study is running"):
            write_kept(self.path / _MARKER, {})
            yield

    def locate(self, specs: Iterable[RunSpec]) -> dict[RunSpec, RunSpec]:
        """Return each run under the name of the folder that holds it, or that will. Nothing is written."""
        located = {}
        taken: set[str] = set()
        # toughen 0.1 gave some different runs with a time budget one name. The one with a former name can be
        # recognised by its settings, so it chooses first.
        for spec in sorted(dict.fromkeys(specs), key=lambda spec: spec.former is None):
            located[spec] = self._locate(spec, taken)
            if spec.config.minutes and "method" not in spec.request.chosen:
                taken.add(located[spec].name)
        return located

    def record_code(self, specs: Iterable[RunSpec]) -> None:
        """Note the user's present code in the runs of toughen 0.1, which did not, so that a later edit shows."""
        for spec in specs:
            if _has_own_code(spec) and self.run(spec).has_config():
                record_code(spec.request, self.run(spec))

    def _locate(self, spec: RunSpec, taken: set[str]) -> RunSpec:
        reasons: list[str] = []
        for stored in self._stored_versions(spec):
            if stored.name in taken:
                continue
            changes = changed_code(stored.request, self.run(stored)) if _has_own_code(spec) else []
            if not changes:
                return stored
            reasons = changes
        free_name = next(name for name in _version_names(spec.name) if not self._run_named(name).is_run())
        if reasons:
            self.outdated[free_name] = reasons
        return replace(spec, name=free_name)

    def _stored_versions(self, spec: RunSpec) -> Iterator[RunSpec]:
        """Yield the runs here that have these settings, whatever code they were trained with."""
        if self.run(spec).is_run():
            yield spec
        for path in sorted((self.path / _RUNS).glob(f"{spec.name}-v*")):
            if re.fullmatch(r"-v\d+", path.name.removeprefix(spec.name)) and RunFolder(path).is_run():
                yield replace(spec, name=path.name)
        if spec.former is not None and self._holds_former(spec.former):
            yield spec.former

    def _holds_former(self, former: RunSpec) -> bool:
        """Return whether toughen 0.1 began this run here. Its name alone may now be another run's."""
        folder = self.run(former)
        try:
            if not folder.has_config() or folder.split_version() > 1:
                return False
            stored = flatten(folder.config())
        except ToughenError:  # it is damaged
            return False
        return all(stored.get(setting) == value for setting, value in part_settings(former.request).items())

    def _run_named(self, name: str) -> RunFolder:
        return RunFolder(self.path / _RUNS / name)


def _has_own_code(spec: RunSpec) -> bool:
    return spec.own_method is not None or spec.own_model is not None


def _version_names(name: str) -> Iterator[str]:
    yield name
    for version in count(2):
        yield f"{name}-v{version}"
