"""Make a user's text fit to stand in a cell or a label."""


def one_line(text: str) -> str:
    """Return `text` with each run of white space or unprintable characters replaced by one space."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable.split())
