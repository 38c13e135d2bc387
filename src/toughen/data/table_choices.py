"""What the user has said of a table. It travels in the source's name, as in `labels.csv#label-column=dx`."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_CHOICE = re.compile(r"#(image-column|label-column|image-folder)=")


class TableChoices(NamedTuple):
    """Whatever is None is found from the table itself."""

    image_column: str | None = None
    label_column: str | None = None
    image_folder: str | None = None  # absolute, or from the table's folder

    @property
    def suffix(self) -> str:
        """The text that follows the source's name."""
        chosen = {key.replace("_", "-"): str(value) for key, value in self._asdict().items() if value is not None}
        return "".join(f"#{key}={quote(value, safe=' ')}" for key, value in chosen.items())


def split_choices(name: str) -> tuple[str, TableChoices]:
    """Return a source's name without its choices, and those. Of two for the same thing, the later one counts."""
    source, *parts = _CHOICE.split(name)
    chosen = {key.replace("-", "_"): unquote(value) for key, value in zip(parts[::2], parts[1::2], strict=True)}
    return source, TableChoices(**chosen)
