"""A table as Markdown, LaTeX and CSV. A user's names stay text in each."""

import csv

from toughen.evaluation import Difference
from toughen.tables import Heading, Row, Table, Value, as_csv, as_latex, as_markdown

AWKWARD_NAME = "=1+2|<b>\\input{x}_%\n"


def awkward_table():
    rows = [
        Row(AWKWARD_NAME, [Value((1.0, 2.0, 6.0), published=4.5)], seeds=3, about={}),
        Row("[b]", [Value((2.0,))], seeds=3, about={}),
    ]
    return Table("T", scale="", headings=[Heading("@A")], rows=rows, notes=[])


def test_markdown_escapes_names():
    assert r"| =1+2\|\<b\>\\input{x}\_% | **3.00 ± 2.65** | 4.50 |" in as_markdown(awkward_table())


def test_latex_escapes_names():
    latex = as_latex(awkward_table())
    assert r"=1+2\textbar{}\textless{}b\textgreater{}\textbackslash{}input\{x\}\_\% & \textbf{3.00 $\pm$" in latex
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


def ranked_table():
    def row(name, accuracy, seconds, threat="linf 0.3", difference=None, **more):
        values = [Value((accuracy,), difference=difference), Value((seconds,)), Value((seconds,))]
        return Row(name, values, seeds=1, about={"Threat": threat}, **more)

    rows = [
        row("base", 50.001, 9, is_baseline=True),
        row("tie", 50.004, 7, difference=Difference(0.0, -0.0125, 0.02, seeds=1)),
        row("worse", 40, 8),
        row("constant", 90, 1, has_learned=False),
        row("easier-threat", 99, 5, threat="linf 0.1"),
    ]
    headings = [
        Heading("PGD", percent=True, compared=True),
        Heading("Seconds", 0, cost=True, follows_threat=False),
        Heading("Epochs", 0, ranked=False),
    ]
    return Table("T", "", headings, rows, [], name="main")


def test_the_best_of_the_useful_models_under_one_threat_is_bold():
    assert as_markdown(ranked_table()).splitlines()[4:9] == [
        "| base | linf 0.3 | **50.00** | baseline | 9 | 9 |",
        "| tie | linf 0.3 | **50.00** | +0.00 (-1.25 to +2.00) | 7 | 7 |",
        "| worse | linf 0.3 | 40.00 | n/a | 8 | 8 |",
        "| constant | linf 0.3 | 90.00 | n/a | 1 | 1 |",
        "| easier-threat | linf 0.1 | 99.00 | n/a | **5** | 5 |",
    ]


def test_latex_has_bold_figures_minus_signs_and_a_label():
    latex = as_latex(ranked_table())
    assert r"tie & linf 0.3 & \textbf{50.00} & +0.00 ($-$1.25 to +2.00) & 7" in latex
    assert "easier-threat" in latex
    assert r"\caption{T}\label{tab:main}" in latex


def test_csv_has_plain_numbers():
    base, tie, *_ = csv.DictReader(as_csv(ranked_table()).splitlines())
    keys = ["PGD mean", "PGD difference", "PGD difference low", "PGD difference high"]
    assert [tie[key] for key in keys] == ["50.004", "0", "-1.25", "2"]
    assert [base[key] for key in keys] == ["50.001", "", "", ""]
