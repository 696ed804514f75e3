"""Runs stages as their inputs become ready, side by side as far as there is room."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    kind: str
    id: str
    needs: tuple[str, ...]
    cached: bool
    work: Callable[[], None] | None = None
    """None for what planning has computed already. A stage records its own failure, and does not raise it."""


def execute(stages: Sequence[Stage], workers: int, stop: threading.Event) -> None:
    """`stages` are in an order in which each comes after what it needs. One worker runs them in this thread."""
    pending = {stage.id: stage for stage in stages if stage.work}
    if workers == 1:
        for stage in pending.values():
            stage.work()  # type: ignore[misc]
        return
    running: dict[Future[None], str] = {}
    with ThreadPoolExecutor(workers, "fedkin-stage") as pool:
        try:
            while pending or running:
                unfinished = {*pending, *running.values()}
                ready = [stage for stage in pending.values() if unfinished.isdisjoint(stage.needs)]
                for stage in ready[: workers - len(running)]:
                    running[pool.submit(pending.pop(stage.id).work)] = stage.id  # type: ignore[arg-type]
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    del running[future]
                    future.result()
        except BaseException:
            stop.set()
            raise


def outline(stages: Sequence[Stage]) -> str:
    width = max(len(stage.id) for stage in stages)
    lines = []
    for stage in stages:
        state = "cached" if stage.cached else "to run" if stage.work else "ready"
        needs = ", ".join(stage.needs) if len(stage.needs) <= 3 else f"{len(stage.needs)} stages"
        lines.append(
            f"{stage.kind:<10} {stage.id:<{width}}  {state:<7}" + (f" <- {needs}" if needs else "")
        )
    return "\n".join(line.rstrip() for line in lines)
