"""Read the TOML files that people write, and name what a word processor or a web page has done to them."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from toughen.utils.errors import ToughenError, brief

_TYPOGRAPHIC_QUOTE = re.compile(r"[\u2018-\u201f\u00ab\u00bb\u00b4\u2032\u2033\uff02]")
_CAUSE_BY_CATEGORY = {
    "Zs": ("a no-break or other special space", "type a plain space there"),
    "Cf": ("an invisible character", "delete it"),
    "Pd": ("a typographic dash", "type a plain - there"),
}


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    """Return the table in a user's file. `kind` is what messages call the file, such as "recipe"."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        found = _pasted_character(error) if isinstance(error, tomllib.TOMLDecodeError) else None
        if found is None:
            raise ToughenError(f"The {kind} {path} is not TOML in UTF-8 ({brief(error)}); correct it.") from None
        line, description = found
        raise ToughenError(f"Line {line} of the {kind} {path} has {description}.") from None


def _pasted_character(error: tomllib.TOMLDecodeError) -> tuple[int, str] | None:
    """Return the line of the character that only looks like TOML's own, with a description and the fix."""
    text = error.doc
    character = text[error.pos : error.pos + 1]
    if not character.isascii():
        category = "Pd" if character == "\N{MINUS SIGN}" else unicodedata.category(character)
        if category in _CAUSE_BY_CATEGORY:
            cause, fix = _CAUSE_BY_CATEGORY[category]
            return error.lineno, f"{cause} (U+{ord(character):04X}) in column {error.colno}; {fix}"

    # A string that such a quote fails to close is noticed only at the end of its line, or of the file.
    for number, line in enumerate(text.split("\n"), 1):
        if number == error.lineno or not character:
            quote = _TYPOGRAPHIC_QUOTE.search(line.partition("#")[0])
            if quote:
                return number, f'the typographic quotation mark {quote[0]}; use straight quotes (")'
    return None
