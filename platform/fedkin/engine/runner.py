"""Steps coroutines by hand, and serves the requests that fit together as one computation."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.core.settings import OptimiserSettings
from fedkin.engine import eager
from fedkin.engine.dp_sgd.noise import NoiseSource
from fedkin.engine.dp_sgd.training import PrivateTraining
from fedkin.engine.refusals import Unstackable, UnverifiedStack, first_line
from fedkin.engine.requests import Predict, Request, Step, Train
from fedkin.engine.stacked.routing import Router
from fedkin.engine.stacked.sizing import wave_for
from fedkin.engine.workspace import Workspace
from fedkin.user_code import tracebacks
from fedkin.user_code.interleaving import Job

OPTIMISER = ("optimizer", "momentum", "weight_decay", "clip_norm")


class JobFailure(Exception):
    """An error in the work of `owner`, with the place in the user's code that raised it."""

    def __init__(self, owner: Any, error: Exception) -> None:
        super().__init__(str(error) if isinstance(error, RunError) else tracebacks.describe(error))
        self.owner = owner


class Engine:
    def __init__(self, space: Workspace) -> None:
        self.space = space
        self.router = Router(space, self.say)
        self._private = PrivateTraining(space, self.say)
        self.used: set[str] = set()
        """The paths on which training has run."""
        self.notices: list[str] = []
        self._said: set[str] = set()
        self._noise: NoiseSource | None = None

    @contextmanager
    def using_noise(self, noise: NoiseSource) -> Iterator[None]:
        """Have DP-SGD draw its noise from this source, in place of the run's seed."""
        self._noise = noise
        try:
            yield
        finally:
            self._noise = None

    def run(self, work: Iterable[tuple[Any, Job]]) -> Iterator[tuple[Any, Any]]:
        """Yield each coroutine's owner and result as it ends. Only one wave of them is in memory at a time."""
        largest = max(model.nbytes for model in self.space.models.values())
        size = 1 if self.space.settings.engine == "eager" else wave_for(largest, self.space.device)
        work = iter(work)
        while wave := list(itertools.islice(work, size)):
            try:
                with self.space.repeatable():
                    yield from self._run_wave(wave)
            finally:
                for _, coroutine in wave:
                    coroutine.close()

    def _run_wave(self, wave: list[tuple[Any, Job]]) -> Iterator[tuple[Any, Any]]:
        ready: Iterable[tuple[tuple[Any, Job], Any]] = [(entry, None) for entry in wave]
        while True:
            waiting: dict[Hashable, dict[Any, tuple[Any, Job]]] = {}
            for (owner, coroutine), answer in ready:
                try:
                    request = coroutine.send(answer)
                    if not isinstance(request, Request):
                        raise TypeError(
                            "Only train, predict, features, loss and grad can be awaited."
                        )
                    waiting.setdefault(request.kind(), {})[request] = owner, coroutine
                except StopIteration as end:
                    yield owner, end.value
                except Exception as error:
                    raise JobFailure(owner, error) from error
            if not waiting:
                return
            ready = itertools.chain.from_iterable(map(self._serve, waiting.values()))

    def _serve(self, group: dict[Any, tuple[Any, Job]]) -> Iterator[tuple[tuple[Any, Job], Any]]:
        """Answer requests of one kind. Whatever stacking leaves runs eagerly, where an error has an owner."""
        first, engine, fault = next(iter(group)), self.space.settings.engine, None
        if isinstance(first, Train) and first.step and not first.descends:
            self._say_what_a_step_ignores(first.step, self.space.optimiser(first))
        private = isinstance(first, Train) and first.private
        if isinstance(first, Train | Predict) and engine != "eager" and not private:
            try:
                for request, answer in self.router.serve(list(group)):
                    self.used.update(["stacked"] * isinstance(first, Train))
                    yield group.pop(request), answer
            except Unstackable as reason:
                if engine == "auto":
                    self.say(f"{first.model} {first.verb} on the eager engine: {reason}.")
                else:
                    fault = RunError(
                        f"train.engine is stacked, but {first.model} cannot be: {reason}. Use auto."
                    )
                    if not isinstance(reason, UnverifiedStack):
                        raise JobFailure(next(iter(group.values()))[0], fault) from reason
            except Exception as error:
                fault = RunError(
                    f"The stacked engine failed on {first.model} where plain PyTorch does not ({first_line(error)})."
                    " That is a fault in fedkin; train.engine=eager avoids it."
                )
                fault.__cause__ = error
        for request, entry in group.items():
            self.used.update(["eager"] * isinstance(first, Train))
            try:
                answer = (
                    self._private.train(request, self._noise)
                    if private
                    else eager.serve(self.space, request)
                )
            except Exception as error:
                raise JobFailure(entry[0], error) from error
            if fault is None or not trees.is_finite(answer):  # its owner says that it diverged
                yield entry, answer
        if fault:
            raise JobFailure(next(iter(group.values()))[0], fault) from fault

    def say(self, notice: str) -> None:
        """Once."""
        if notice not in self._said:
            self._said.add(notice)
            self.notices.append(notice)

    def _say_what_a_step_ignores(self, step: Step, settings: OptimiserSettings) -> None:
        usual = OptimiserSettings(0)
        if unused := [
            name for name in OPTIMISER if getattr(settings, name) != getattr(usual, name)
        ]:
            name = getattr(getattr(step, "func", step), "__qualname__", "The method's step")
            self.say(
                f"{name} replaces the optimiser, so it trains without train.{', train.'.join(unused)}."
            )
