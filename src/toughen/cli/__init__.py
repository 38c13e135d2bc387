"""The command line: arguments in, tables out. torch is imported only once a command runs."""

from toughen.cli.program import app, main

__all__ = ["app", "main"]
