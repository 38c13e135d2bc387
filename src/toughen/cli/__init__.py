"""Arguments in, tables out. torch is imported only once a command runs."""

import gc
import sys

from toughen.cli.comparing import app
from toughen.errors import ToughenError


def main() -> None:
    try:
        app(prog_name="toughen")
    except ToughenError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # or Python would spend a second on collecting torch as it exits
