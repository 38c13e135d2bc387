"""TOML that has been through a word processor or a web page."""

import pytest

from toughen import ToughenError
from toughen.utils.toml_files import read_toml


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("epochs =\u00a03", "no-break"),
        ("\u202fepochs = 3", "no-break"),
        ("epochs = 3\u200b", "invisible"),
        ("method = \u201cfat\u201d", "typographic quotation mark"),
        ('method = "fat\u201d', "typographic quotation mark"),
        ("method = 'fat\u2019", "typographic quotation mark"),
        ("seed = \u22121", "typographic dash"),
    ],
)
def test_the_pasted_character_is_named(tmp_path, line, cause):
    (tmp_path / "r.toml").write_text(f"# \u201cMy\u00a0recipe\u201d\n{line}\nlr = 1\n", encoding="utf-8")
    with pytest.raises(ToughenError, match=f"Line 2 of the recipe .*{cause}"):
        read_toml(tmp_path / "r.toml", "recipe")


def test_such_characters_may_stand_in_strings(tmp_path):
    (tmp_path / "r.toml").write_text('title = "\u201cA\u00a0B\u201d"', encoding="utf-8-sig")
    assert read_toml(tmp_path / "r.toml", "study") == {"title": "\u201cA\u00a0B\u201d"}
