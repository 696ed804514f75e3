"""Runs stages as their inputs become ready, side by side as far as there is room."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

MAX_NAMED_NEEDS = 3
"""The outline gives only the number of a stage's needs if it has more than this."""


@dataclass(frozen=True)
class Stage:
    """One piece of a command's work."""

    kind: str
    id: str
    needs: tuple[str, ...]
    """The ids of the stages that must end first."""
    cached: bool
    """Whether its result is stored already."""
    work: Callable[[], None] | None = None
    """None if nothing is left to do. The work records its own failure, and does not raise it."""


def execute(stages: Sequence[Stage], workers: int, stop: threading.Event) -> None:
    """Do the work of some stages.

    Args:
        stages: The stages, each after those that it needs.
        workers: How many may work at once. A single worker is this very thread.
        stop: It is set if this raises, so that the stages that are still working give up.
    """
    pending = {stage.id: stage.work for stage in stages if stage.work}
    if workers == 1:
        for work in pending.values():
            work()
        return

    needs = {stage.id: stage.needs for stage in stages}
    running: dict[Future[None], str] = {}
    with ThreadPoolExecutor(workers, "fedkin-stage") as pool:
        try:
            while pending or running:
                unfinished = {*pending, *running.values()}
                ready = [name for name in pending if unfinished.isdisjoint(needs[name])]
                for name in ready[: workers - len(running)]:
                    future = pool.submit(pending.pop(name))
                    running[future] = name
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    del running[future]
                    future.result()
        except BaseException:
            stop.set()
            raise


def outline(stages: Sequence[Stage]) -> str:
    """Return a table with a line for each stage: its kind, its id, its state and its needs."""
    width = max(len(stage.id) for stage in stages)
    lines = []
    for stage in stages:
        line = f"{stage.kind:<10} {stage.id:<{width}}  {_state(stage):<7}"
        if len(stage.needs) > MAX_NAMED_NEEDS:
            line += f" <- {len(stage.needs)} stages"
        elif stage.needs:
            line += f" <- {', '.join(stage.needs)}"
        lines.append(line.rstrip())
    return "\n".join(lines)


def _state(stage: Stage) -> str:
    if stage.cached:
        return "cached"
    return "to run" if stage.work else "ready"
