"""What an actor sends back: a result, or the error that took its place.

Errors travel as values, so that an error in a method's code is never taken for a lost actor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import ray

from fedkin.core.errors import InputError, RunError, WorkerLost
from fedkin.user_code import tracebacks
from fedkin_actors import serialisation
from fedkin_actors.shared_memory import Posted, collect


def reply(function: Callable[[], Any]) -> bytes:
    """Call `function`, and return its result or its error as a message."""
    try:
        return serialisation.dumps(function())
    except (RunError, InputError, WorkerLost) as error:
        return serialisation.dumps(type(error)(str(error)))
    except Exception as error:
        return serialisation.dumps(RunError(tracebacks.describe(error)))


def unpack(posted: Posted) -> Any:
    """Return the value in a message, or raise the error in it.

    Raises:
        WorkerLost: If the message was in the memory of an actor that is gone.
    """
    try:
        message = collect(posted)
    except OSError as error:
        raise WorkerLost(f"An actor was gone before its message was read: {error}") from error
    value = serialisation.loads(message)
    if isinstance(value, Exception):
        raise value
    return value


def fetch(references: Sequence[Any]) -> list[Any]:
    """Wait for the replies to some calls of actors, and unpack them.

    Raises:
        WorkerLost: If Ray has lost an actor or its reply.
    """
    return [unpack(posted) for posted in gather(references)]


def gather(references: Sequence[Any]) -> list[Any]:
    """Return what some calls of actors have returned as it is, or raise `WorkerLost`."""
    try:
        return ray.get(list(references))
    except ray.exceptions.RayError as error:
        raise WorkerLost(str(error).strip().splitlines()[0]) from error
