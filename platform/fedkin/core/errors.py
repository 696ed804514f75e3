"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable

MOST_NAMES_LISTED = 60


class InputError(ValueError):
    """A config, file or request cannot be used. The command line prints it and exits with 2."""


class UnfitColumn(InputError):
    """A column cannot serve in its role.

    The message quotes no cell, so a real site may pass it on to the coordinator.
    """


class RunError(RuntimeError):
    """A run has begun and cannot go on. The command line prints it and exits with 1."""


class WorkerLost(Exception):
    """An actor or a node is gone. The run can go on from its last checkpoint."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not among `known`, which suggests the nearest that is."""
    names = list(known)
    near = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    listed = ", ".join(names[:MOST_NAMES_LISTED])
    if len(names) > MOST_NAMES_LISTED:
        listed += ", ..."
    return InputError(f"Unknown {kind} {name!r}.{hint} Known: {listed or 'none'}.")


NOT_FINITE = "not finite; a lower train.lr may help"
"""How the error of a run that diverges ends."""
