"""Tables of figures, and their Markdown, CSV and LaTeX forms."""

from toughen.tables.table import Heading, Row, Table, Value, as_csv, as_latex, as_markdown, one_line

__all__ = ["Heading", "Row", "Table", "Value", "as_csv", "as_latex", "as_markdown", "one_line"]
