"""What a study's runs have kept so far, and what they still lack. It needs neither weights nor data."""

from collections.abc import Mapping

from toughen.reports import Measured, MeasuredRun, Measurement, MeasurementResult, TestProtocol
from toughen.runs import MEASUREMENTS_FOLDER
from toughen.studies.folder import StudyFolder
from toughen.studies.run_spec import RunSpec
from toughen.studies.workers import Task, Tests, open_run
from toughen.utils.errors import ToughenError


class StoredResults:
    """Reads the runs in a study's folder, and remembers which have failed.

    Args:
        folder: The study's folder.
        display_only: Whether nothing will be measured, so that figures are shown even if they may be out of date.
    """

    def __init__(self, folder: StudyFolder, display_only: bool = False) -> None:
        self.folder = folder
        self._display_only = display_only
        self.failures: dict[str, str] = {}  # the reason, by the run's name
        self._finished: dict[tuple[RunSpec, TestProtocol], Measured] = {}

    def finished(self, run: RunSpec, protocol: TestProtocol | None = None) -> Measured | None:
        """Return the stored run, or None if it has not finished training. A given model must have been measured."""
        key = (run, protocol or TestProtocol())
        folder = self.folder.run(run)
        is_begun = (folder.path / MEASUREMENTS_FOLDER).is_dir() if run.is_given else folder.is_run()
        if key not in self._finished and is_begun:
            stored = open_run(run, folder, key[1])
            stored.display_only = self._display_only
            try:
                if not isinstance(stored, MeasuredRun) or (
                    stored.metadata.finished and stored.config and stored.history
                ):
                    self._finished[key] = stored
            except ToughenError as error:  # one of those files is damaged
                self.failures[run.name] = str(error)
        return self._finished.get(key)

    def forget_given_models(self) -> None:
        """Have them opened again, as their test images follow from runs that may just have been trained."""
        self._finished = {key: stored for key, stored in self._finished.items() if not key[0].is_given}

    def kept(self, run: RunSpec, protocol: TestProtocol, measurement: Measurement) -> MeasurementResult | None:
        """Return a measurement's result, or None if the run has not kept one."""
        stored = self.finished(run, protocol)
        return None if stored is None else stored.kept(measurement)

    def tasks(self, wanted: Mapping[RunSpec, Tests]) -> list[Task]:
        """Return a task for each run that lacks something and has not failed."""
        tasks = []
        for run, tests in wanted.items():
            needs_training = not run.is_given and self.finished(run) is None
            missing = [test for test in dict.fromkeys(tests) if self.kept(run, *test) is None]
            if (needs_training or missing) and run.name not in self.failures:
                tasks.append(Task(run, self.folder.run(run), needs_training, missing))
        return tasks
