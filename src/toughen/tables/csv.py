"""Write a table as CSV."""

import csv
import io
import math

from toughen.tables.table import Table
from toughen.tables.text import one_line


def as_csv(table: Table) -> str:
    """Return the table for programs to read: one number in each field, and every condition on every row."""
    conditions = table.conditions
    has_published = [table.has_published(column) for column in range(len(table.headings))]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")

    header = ["Method", *conditions]
    for heading, with_published in zip(table.headings, has_published, strict=True):
        header += [f"{heading.title} {statistic}" for statistic in ("mean", "deviation", "seeds")]
        if with_published:
            header.append(f"{heading.title} published")
        if heading.compared:
            header += [f"{heading.title} difference{bound}" for bound in ("", " low", " high")]
    writer.writerow(map(_escape, [*header, "Scale"]))

    for row in table.rows:
        fields = [_escape(label) for label in row.label_cells(conditions)]
        for heading, value, with_published in zip(table.headings, row.values, has_published, strict=True):
            fields += [_number(value.mean), _number(value.deviation), _number(len(value.samples))]
            if with_published:
                fields.append(_number(value.published))
            if heading.compared:
                fields += [_number(100 * share) for share in value.difference[:3]] if value.difference else [""] * 3
        writer.writerow([*fields, _escape(table.scale)])
    return file.getvalue()


def _number(number: float | None) -> str:
    if number is None or not math.isfinite(number):
        return ""
    return f"{number:.6g}"


def _escape(text: str) -> str:
    return as_text_cell(one_line(text))


def as_text_cell(text: str) -> str:
    """Return `text`, after an apostrophe if a spreadsheet would run it as a formula."""
    if one_line(text).startswith(("=", "+", "-", "@")):
        return "'" + text
    return text
