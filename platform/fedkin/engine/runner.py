"""Steps coroutines by hand, and serves the requests that fit together as one computation."""

import importlib
import itertools
import traceback
from collections.abc import Coroutine, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

from fedkin.engine import eager, inference, stacked
from fedkin.engine.planner import Planner
from fedkin.engine.requests import Inspect, Predict, Request, Train, Unstackable
from fedkin.engine.workspace import Workspace
from fedkin.errors import RunError

WAVE_BYTES, WAVE_CLIENTS = 128 << 20, 512
Work = Coroutine[Any, Any, Any]


class Failure(Exception):
    """An error in the work of `owner`, with the line that raised it."""

    def __init__(self, owner: Any, error: Exception) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        library = Path(__file__).parents[1]
        theirs = [
            f for f in frames if "site-packages" not in f.filename and not Path(f.filename).is_relative_to(library)
        ]
        where = f" (in {theirs[-1].name}, line {theirs[-1].lineno})" if theirs else ""
        super().__init__(str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}{where}")
        self.owner = owner


class Engine:
    def __init__(self, space: Workspace) -> None:
        # Tracing and torch.optim both load this. Its two seconds must not be charged to some method's first round.
        importlib.import_module("torch._dynamo")
        self.space = space
        self.planner = Planner(space)
        self.used: set[str] = set()
        """The paths on which training has run."""
        self.notices: list[str] = []
        self._declined: set[Hashable] = set()

    def run(self, work: Iterable[tuple[Any, Work]]) -> Iterator[tuple[Any, Any]]:
        """Yield each coroutine's owner and result as it ends. Only one wave of them is in memory at a time."""
        largest = max(model.nbytes for model in self.space.models.values())
        size = 1 if self.space.settings.engine == "eager" else max(2, min(WAVE_CLIENTS, WAVE_BYTES // largest))
        work = iter(work)
        while wave := list(itertools.islice(work, size)):
            try:
                with self.space.repeatable():
                    yield from self._run_wave(wave)
            finally:
                for _, coroutine in wave:
                    coroutine.close()

    def _run_wave(self, wave: list[tuple[Any, Work]]) -> Iterator[tuple[Any, Any]]:
        ready: Iterable[tuple[tuple[Any, Work], Any]] = [(entry, None) for entry in wave]
        while True:
            waiting: dict[Hashable, dict[Any, tuple[Any, Work]]] = {}
            for (owner, coroutine), answer in ready:
                try:
                    request = coroutine.send(answer)
                    if not isinstance(request, Request):
                        raise TypeError("Only train, predict, loss and grad can be awaited.")
                    waiting.setdefault(request.kind(), {})[request] = owner, coroutine
                except StopIteration as end:
                    yield owner, end.value
                except Exception as error:
                    raise Failure(owner, error) from error
            if not waiting:
                return
            ready = itertools.chain.from_iterable(map(self._serve, waiting.values()))

    def _serve(self, group: dict[Any, tuple[Any, Work]]) -> Iterator[tuple[tuple[Any, Work], Any]]:
        """Answer requests of one kind. Whatever stacking leaves runs eagerly, where an error has an owner."""
        first = next(iter(group))
        if isinstance(first, Train | Predict) and self.space.settings.engine != "eager":
            model = first.model if isinstance(first, Train) else first.weights.layout.model
            code = [getattr(f, "__code__", f) for f in (first.loss, first.step)] if isinstance(first, Train) else []
            subject: Any = (type(first), model, *code)
            try:
                for request, answer in () if subject in self._declined else self._stacked(list(group)):
                    yield group.pop(request), answer
            except Exception as error:
                reason = str(error) if isinstance(error, Unstackable) else f"stacking failed with {error!r:.200}"
                if self.space.settings.engine == "stacked":
                    raise Failure(next(iter(group.values()))[0], Unstackable(f"{model}: {reason}")) from error
                self._declined.add(subject)
                self.notices.append(f"{model} runs on the eager engine: {reason}.")
        for request, entry in group.items():
            try:
                answer = self._eager(request)
            except Exception as error:
                raise Failure(entry[0], error) from error
            yield entry, answer

    def _stacked(self, requests: list[Any]) -> Iterator[tuple[Request, Any]]:
        if isinstance(requests[0], Predict):
            yield from zip(requests, inference.predict(self.planner, requests))
            return
        for stack in stacked.stacks(self.planner, requests):
            stack.train()
            self.used.add("stacked")
            yield from stack.results()

    def _eager(self, request: Train | Predict | Inspect) -> Any:
        if isinstance(request, Train):
            self.used.add("eager")
            return eager.train(self.space, request)
        return (
            eager.predict(self.space, request) if isinstance(request, Predict) else eager.inspect(self.space, request)
        )
