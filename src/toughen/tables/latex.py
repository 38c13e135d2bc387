"""Write a table as LaTeX."""

from toughen.tables.table import Cell, Table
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
    label = r"\label{tab:" + table.name + "}" if table.name else ""
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering",
        r"\caption{" + _escape(table.title) + "}" + label,
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        r"\begin{tabular}{" + alignments + "}",
        r"\toprule",
        _row(header, labels=len(header)),
        r"\midrule",
        *(_row(row, table.labels) for row in rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\par\smallskip{\footnotesize " + _escape(footnote) + "}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _row(cells: list[Cell], labels: int) -> str:
    texts = []
    for column, cell in enumerate(cells):
        text = _escape(cell.text)
        if column >= labels:
            text = text.replace("-", "$-$")
        texts.append(r"\textbf{" + text + "}" if cell.bold else text)
    return " & ".join(texts) + r" \\"


def _escape(text: str) -> str:
    return one_line(text).translate(_ESCAPES)
