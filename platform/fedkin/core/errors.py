"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A config, file or request that cannot be used. The command line prints it and exits with 2."""


class RunError(RuntimeError):
    """A run that began and cannot go on. The command line prints it and exits with 1."""


class WorkerLost(Exception):
    """An actor or a node is gone. The run can go on from its last checkpoint."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = list(known)
    near = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    listed = ", ".join(names[:60]) + (", ..." if len(names) > 60 else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Known: {listed or 'none'}.")


NOT_FINITE = "not finite; a lower train.lr may help"
"""How the error of a run that diverges ends. A real site passes on only that."""
