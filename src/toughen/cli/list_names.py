"""`toughen list`."""

from typing import Annotated

from typer import Argument

_TOPICS = "methods, models, attacks, threats, presets, recipes, studies, data or settings"


def list_names(topic: Annotated[str | None, Argument(metavar="TOPIC", help=f"One of {_TOPICS}.")] = None) -> None:
    """List the methods, models, attacks and more.

    Without a topic it prints every name that the options take. With one, it also says what each name means.

    \b
    toughen list attacks
    """
    from toughen.cli import output

    if topic is None:
        output.print_topics()
    else:
        output.print_topic(topic)
