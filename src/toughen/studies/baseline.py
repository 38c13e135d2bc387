"""Find the row that each row of a table is compared with."""

from collections.abc import Sequence

from toughen.reports import data_label
from toughen.studies.plan import RowPlan
from toughen.utils.errors import ToughenError, unknown


def assign_baselines(rows: Sequence[RowPlan], name: str, title: str) -> None:
    """Give each row the baseline on its own data.

    Args:
        rows: The table's rows.
        name: A row's whole name. Or that of a row with a grid: each row then gets the point that is its own.
        title: The table's, for messages.
    """
    wanted = name.strip().casefold()
    named = [row for row in rows if row.name == name] or [row for row in rows if row.name.casefold() == wanted]
    series = [row for row in rows if row.series.casefold() == wanted]
    if not (named or series):
        raise unknown(f"baseline of {title}:", name, dict.fromkeys(row.name for row in rows))
    for row in rows:
        matches = named or [other for other in series if other.point.items() <= row.point.items()]
        matches = [other for other in matches if other.data == row.data]
        if len(matches) != 1:
            raise ToughenError(
                f"The baseline {name} of {title} names no single row to compare {row.name} on "
                f"{data_label(row.data)} with; give the whole name of a row that each data set has."
            )
        row.baseline = matches[0]
