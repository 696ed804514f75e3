"""Turns the way in which a command ends into its exit status."""

import sys
from collections.abc import Callable


def exit_status(program: Callable[..., object], arguments: list[str] | None) -> int:
    """Run a typer program. An error that is meant for users is printed without a traceback.

    Returns:
        0 if all is done, 1 if a run has failed, and 2 if the input is bad.
    """
    try:
        program(arguments, prog_name="fedkin")
    except SystemExit as end:
        if isinstance(end.code, int):
            return end.code
        return 0 if end.code is None else 1
    except Exception as error:
        from fedkin.core.errors import InputError, RunError

        if not isinstance(error, InputError | RunError | OSError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0
