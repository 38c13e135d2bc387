"""The CSV file with a row for each test image."""

import csv
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile

from toughen.evaluation import Result
from toughen.tables import as_text_cell
from toughen.utils.atomic_io import cannot_write, storing
from toughen.utils.errors import ToughenError

_COLUMNS = ("source", "label", "predicted", "attacked_prediction", "robust", "broken_by")


class PerImageFile:
    """A place for the rows. It is checked at once, so that a mistake does not cost a whole evaluation."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        if self._path.suffix.lower() != ".csv":
            raise ToughenError(f"The images' rows are written as CSV, so name a .csv file in place of {path}.")
        try:
            if self._path.exists() and not self._holds_rows():
                raise ToughenError(
                    f"{path} holds other data, which would be lost; choose a new name for --per-image."
                )
            self._path.parent.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def _holds_rows(self) -> bool:
        """Return whether the file is empty, or is what an earlier evaluation wrote."""
        with self._path.open(encoding="utf-8", errors="replace") as file:
            return file.readline(200) in ("", ",".join(_COLUMNS) + "\n")

    def write(self, result: Result) -> None:
        """Write the result's images, weakest first."""
        # A file's name need not be valid UTF-8.
        with (
            storing(self._path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(_COLUMNS)
            for image in result.per_image:
                texts = (image.source, image.label, image.predicted, image.attacked_prediction)
                writer.writerow([*map(as_text_cell, texts), image.robust, as_text_cell(image.broken_by or "")])
