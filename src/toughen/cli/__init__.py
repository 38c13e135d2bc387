"""Arguments in, tables out. torch is imported only once a command runs."""

import sys

from toughen.cli.comparing import app
from toughen.utils.errors import ToughenError
from toughen.utils.process import hide_library_warnings


def main() -> None:
    hide_library_warnings()
    try:
        app(prog_name="toughen")
    except ToughenError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
