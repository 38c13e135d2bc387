"""`toughen list`."""

from typing import Annotated

from typer import Argument

_TOPICS = "methods, models, attacks, threats, presets, recipes, studies, data or settings"


def list_names(topic: Annotated[str | None, Argument(help=f"One of {_TOPICS}.")] = None) -> None:
    """Print every name that the options take, or those of one topic with what they mean."""
    from toughen.cli import output

    if topic is None:
        output.print_topics()
    else:
        output.print_topic(topic)
