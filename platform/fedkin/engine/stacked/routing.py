"""Takes requests down the fastest stacked path that has matched the eager one, and steps down when it must."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fedkin.engine.compile.planner import Planner
from fedkin.engine.refusals import NotRowWise, Unstackable, UnverifiedStack, out_of_memory
from fedkin.engine.requests import Predict, Train
from fedkin.engine.stacked.prediction import PredictionPath
from fedkin.engine.stacked.route import Route
from fedkin.engine.stacked.shared_base import SharedBasePath
from fedkin.engine.stacked.training import TrainingPath
from fedkin.engine.stacked.verification import Mismatch, StackedPath, verify
from fedkin.engine.workspace import Workspace


class Router:
    def __init__(self, space: Workspace, say: Callable[[str], None]) -> None:
        self.space, self.planner, self._say = space, Planner(space), say
        self._routes: dict[Hashable, Route] = {}
        self._verdicts: dict[Hashable, str | None] = {}

    def path(self, requests: Sequence[Any], route: Route) -> StackedPath:
        if (model := self.space.models[requests[0].model]).rows_apart:
            return SharedBasePath(self.space, requests, route)
        if model.recalled:
            raise Unstackable("each row passes its frozen front only once, which saves more")
        return (TrainingPath if isinstance(requests[0], Train) else PredictionPath)(
            self.planner, requests, route
        )

    def serve(self, requests: Sequence[Train | Predict]) -> Iterator[tuple[Any, Any]]:
        """Answers to requests of one kind. `Unstackable` leaves those that have none yet to the eager path.

        Only a sample's verdict and a lack of memory are carried to later calls. All else is decided for each, so that
        a resumed run takes the same paths.
        """
        first, pending = requests[0], dict.fromkeys(requests)
        subject = first.subject()
        route = self._routes.get(subject, Route())
        while pending:
            width = 1
            try:
                path = self.path(list(pending), route)
                width = path.width
                self._verify(path, (subject, route.fast, path.traits()))
                for request, answer in path.serve(path.requests):
                    del pending[request]
                    yield request, answer
            except NotRowWise as cause:
                if route.apart or not getattr(first, "loss", None):
                    raise Unstackable(f"its step needs one client's batch, for {cause}") from None
                route = replace(route, apart=True)
            except Mismatch as reason:
                if not route.fast:
                    raise
                route, mismatch = replace(route, fast=False), reason
            except Exception as error:
                if not out_of_memory(error):
                    raise
                if width == 1:
                    raise UnverifiedStack("a stack of it does not fit in memory") from None
                route = replace(route, widest=width // 2)
                self._routes[subject] = Route(widest=route.widest)
        if not route.fast:
            self._say(
                f"{first.model} {first.verb} on the plain stacked path, without fused updates or kernels: {mismatch}."
            )
        if subject in self._routes:
            self._say(
                f"{first.model} {first.verb} in stacks of {route.widest} or fewer: wider ones ran out of memory."
            )

    def _verify(self, path: StackedPath, key: Hashable) -> None:
        if key not in self._verdicts:
            try:
                verify(self.space, path)
                self._verdicts[key] = None
            except Mismatch as reason:
                self._verdicts[key] = str(reason)
        if self._verdicts[key]:
            raise Mismatch(self._verdicts[key])
