"""Write a table as Markdown."""

import re

from toughen.tables.table import Cell, Table
from toughen.tables.text import one_line

_SPECIAL_CHARACTER = re.compile(r"([\\`*_\[\]<>|&$~#!])")


def as_markdown(table: Table) -> str:
    """Return a Markdown document with the table's title, scale, cells and footnotes."""
    header, *rows = table.grid()
    alignments = [Cell("---")] * table.labels + [Cell("---:")] * (len(header) - table.labels)
    lines = [_row(header), _row(alignments), *map(_row, rows)]
    footnotes = [f"- {_escape(note)}" for note in table.footnotes()]
    paragraphs = [f"# {_escape(table.title)}", _escape(table.scale), "\n".join(lines), "\n".join(footnotes)]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def _row(cells: list[Cell]) -> str:
    texts = [f"**{_escape(cell.text)}**" if cell.bold else _escape(cell.text) for cell in cells]
    return "| " + " | ".join(texts) + " |"


def _escape(text: str) -> str:
    return _SPECIAL_CHARACTER.sub(r"\\\1", one_line(text))
