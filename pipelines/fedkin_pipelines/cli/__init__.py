"""The command line."""

import sys

from fedkin_pipelines.cli.commands import app
from fedkin_pipelines.cli.status import exit_status


def status_of(arguments: list[str] | None = None) -> int:
    return exit_status(app, arguments)


def main(arguments: list[str] | None = None) -> None:
    sys.exit(status_of(arguments))
