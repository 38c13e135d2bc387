"""`toughen list`."""


def list_names() -> None:
    """Name the methods, models, attacks, presets, recipes, data sets and settings."""
    from toughen.cli import output

    output.print_catalog()
