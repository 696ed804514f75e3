"""How a command line ends."""

import sys
from collections.abc import Callable


def exit_status(program: Callable[..., object], arguments: list[str] | None) -> int:
    """Run a command line, and give its exit status: 0 done, 1 a run failed, 2 bad input."""
    try:
        program(arguments, prog_name="fedkin")
    except SystemExit as end:
        return end.code if isinstance(end.code, int) else int(end.code is not None)
    except Exception as error:
        from fedkin.core.errors import InputError, RunError

        if not isinstance(error, InputError | RunError | OSError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0
