"""The `fedkin` command."""

import gc
import sys

from fedkin_pipelines.cli.commands import app
from fedkin_pipelines.cli.status import exit_status


def status_of(arguments: list[str] | None = None) -> int:
    """Run `fedkin` with these arguments, or with the process's own, and return its exit status."""
    return exit_status(app, arguments)


def main(arguments: list[str] | None = None) -> None:
    """Run `fedkin`, and exit with its status."""
    # Imports make a million objects, which the collector would walk again and again.
    gc.set_threshold(200_000, 10, 10)
    status = status_of(arguments)
    gc.freeze()  # It would walk them once more at the exit.
    sys.exit(status)
