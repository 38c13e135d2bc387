"""A table as Markdown, LaTeX and CSV. A user's names stay text in each."""

import csv

from toughen.tables import Heading, Row, Table, Value, as_csv, as_latex, as_markdown

AWKWARD_NAME = "=1+2|<b>\\input{x}_%\n"


def awkward_table():
    rows = [
        Row(AWKWARD_NAME, [Value((1.0, 2.0, 6.0), published=4.5)], seeds=3, about={}),
        Row("[b]", [Value((2.0,))], seeds=3, about={}),
    ]
    return Table("T", scale="", headings=[Heading("@A")], rows=rows, notes=[])


def test_markdown_escapes_names():
    assert r"| =1+2\|\<b\>\\input{x}\_% | 3.00 ± 2.65 | 4.50 |" in as_markdown(awkward_table())


def test_latex_escapes_names():
    latex = as_latex(awkward_table())
    assert r"=1+2\textbar{}\textless{}b\textgreater{}\textbackslash{}input\{x\}\_\% & 3.00 $\pm$" in latex
    assert r"{[}b{]} & 2.00 (1 of 3) &  \\" in latex


def test_csv_holds_no_formulas():
    header, first_row, _ = csv.reader(as_csv(awkward_table()).splitlines())
    assert header[1] == "'@A mean"
    assert first_row[:5] == ["'" + AWKWARD_NAME.strip(), "3", "2.64575", "3", "4.5"]


def test_a_condition_gets_a_column_if_it_varies_and_else_a_footnote():
    rows = [
        Row("pgd", [Value((50.0,))], seeds=1, about={"Data": "mnist", "Threat": "linf 0.3"}),
        Row("fat", [Value()], seeds=1, about={"Data": "mnist", "Threat": "l2 2"}),
    ]
    table = Table("Robustness", "Tiny scale.", [Heading("PGD", decimals=1, percent=True)], rows, ["A note."])
    assert as_markdown(table).splitlines() == [
        "# Robustness",
        "",
        "Tiny scale.",
        "",
        "| Method | Threat | PGD |",
        "| --- | --- | ---: |",
        "| pgd | linf 0.3 | 50.0 |",
        "| fat | l2 2 | n/a |",
        "",
        "- Data: mnist. Accuracies are in percent. Measured with one seed.",
        "- A note.",
    ]
