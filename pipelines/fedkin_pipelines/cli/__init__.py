"""The command line."""

import gc
import sys

from fedkin_pipelines.cli.commands import app
from fedkin_pipelines.cli.status import exit_status


def status_of(arguments: list[str] | None = None) -> int:
    return exit_status(app, arguments)


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(
        200_000, 10, 10
    )  # imports make a million objects, which the collector would walk again and again
    status = status_of(arguments)
    gc.freeze()  # and again at the exit
    sys.exit(status)
