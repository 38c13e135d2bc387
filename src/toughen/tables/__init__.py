"""Tables of figures, and their Markdown, CSV and LaTeX forms."""

from toughen.tables.csv import as_csv, as_text_cell
from toughen.tables.latex import as_latex
from toughen.tables.markdown import as_markdown
from toughen.tables.table import Heading, Row, Table, Value
from toughen.tables.text import one_line

__all__ = ["Heading", "Row", "Table", "Value", "as_csv", "as_latex", "as_markdown", "as_text_cell", "one_line"]
