"""Write a table as LaTeX."""

from toughen.tables.table import Table
from toughen.tables.text import one_line

_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        **{character: "\\" + character for character in "&%$#_{}"},
        # At the start of a row, these would be read as arguments of the line break before it.
        **{character: "{" + character + "}" for character in "[]*"},
    }
)


def as_latex(table: Table) -> str:
    """Return a `table` environment in the booktabs style, which shrinks to the line's width if it must."""
    header, *rows = table.grid()
    alignments = "l" * table.labels + "r" * (len(header) - table.labels)
    footnote = " ".join([table.scale, *table.footnotes()])
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering",
        r"\caption{" + _escape(table.title) + "}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        r"\begin{tabular}{" + alignments + "}",
        r"\toprule",
        _row(header),
        r"\midrule",
        *map(_row, rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\par\smallskip{\footnotesize " + _escape(footnote) + "}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _row(cells: list[str]) -> str:
    return " & ".join(map(_escape, cells)) + r" \\"


def _escape(text: str) -> str:
    return one_line(text).translate(_ESCAPES)
