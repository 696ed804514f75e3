"""The stacked path for requests to train: which form their stacks take, and what shows that it is right."""

import traceback
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from fedkin.core import trees, weights
from fedkin.core.seeding import default_generator
from fedkin.engine.batch_order import epoch_lengths, has_batch_norm
from fedkin.engine.compile.chains import is_cross_entropy
from fedkin.engine.compile.plan import Plan
from fedkin.engine.compile.planner import Planner
from fedkin.engine.compile.samples import shaken
from fedkin.engine.kernels import native
from fedkin.engine.kernels.chain import MOST_ROWS, Chain
from fedkin.engine.kernels.dense import LowRank
from fedkin.engine.refusals import (
    NotRowWise,
    Unstackable,
    UnverifiedStack,
    first_line,
    out_of_memory,
)
from fedkin.engine.requests import Train, Trained
from fedkin.engine.stacked.chained import ChainStack
from fedkin.engine.stacked.custom import row_wise
from fedkin.engine.stacked.custom.contexts import is_shared
from fedkin.engine.stacked.route import Route
from fedkin.engine.stacked.sizing import require_types, split_evenly, width_for
from fedkin.engine.stacked.stacks import CustomStack, OptimisedStack, Recipe, Stack
from fedkin.user_code.snapshot import Snapshot

LARGE_MODEL = 6 << 20  # bytes from which one client alone keeps a core busy
MANY_ACTIVATIONS = 1 << 20  # from which padding costs more than tracing each length of batch
LOW_RANK_ROWS = (
    128  # below this many rows a step, the shared product is no faster than each client's own
)
ENGINE = Path(__file__).parents[1]
# Errors pass through these on their way from a method's own code.
LIBRARIES = (Path(torch.__file__).parent, Path(row_wise.__file__), Path(weights.__file__))


class TrainingPath:
    """Requests of one kind, in stacks of similar length."""

    def __init__(self, planner: Planner, requests: Sequence[Train], route: Route) -> None:
        space, first = planner.space, requests[0]
        model, settings = space.models[first.model], space.settings
        if model.nbytes > LARGE_MODEL and space.device.type == "cpu" and settings.engine == "auto":
            convolutional = (
                2 * sum(value.nbytes for value in model.initial.values() if value.dim() == 4)
                > model.nbytes
            )
            if not (
                convolutional and route.fast and native.serves() and settings.precision == "float32"
            ):
                raise Unstackable("it is too large for a CPU to gain from stacking")
        for column in zip(
            *((*request.carry, request.anchor, *request.context.leaves) for request in requests)
        ):
            if isinstance(column[0], weights.Weights) and column[0].layout.model in space.models:
                require_types(space.models[column[0].layout.model], column)
        batch_norm, optimiser = has_batch_norm(first, space), space.optimiser(first)
        self.planner, self.fast = planner, route.fast
        self._epochs = {
            n: epoch_lengths(n, settings, batch_norm) for n in {len(r.rows) for r in requests}
        }
        self.requests = sorted(requests, key=lambda request: -self._steps(request))
        self._lengths = {length for epoch in self._epochs.values() for length in epoch}
        batch = max(min(settings.batch, 1 << (max(self._epochs) - 1).bit_length()), 1 + batch_norm)
        plan = planner.plan(first.model, True, batch, sorted(self._lengths))

        fusing = route.fast and optimiser.plain and not first.step
        self.chain = self._chain(plan) if fusing else None
        tables = (
            plan.tables if space.device.type == "cpu" else set()
        )  # finding their entries would wait for a GPU
        fused = frozenset(
            (plan.dense.keys() | tables) & set(first.trained) if fusing and not self.chain else ()
        )
        low_rank, copies = self._low_rank(plan, fused), 1 if first.step or fusing else 3
        own = sum(value.nbytes for key, value in model.initial.items() if key not in low_rank)
        columns = zip(*(request.networks[len(first.parts) :] for request in requests))
        given = [
            x[0]
            for x in columns
            if isinstance(x[0], weights.Weights) and (first.loss or not is_shared(x))
        ]
        own += trees.nbytes([given, [first.carry[place] for place in first.parts[1:]]])
        width = width_for(own if self.chain else copies * own + 4 * plan.activations, space.device)
        if low_rank and min(width, len(requests)) * plan.batch < LOW_RANK_ROWS:
            low_rank, width = {}, width_for(model.nbytes + 4 * plan.activations, space.device)
        self.width = min(width, route.widest, len(requests))
        apart = route.apart or any(other.loss != first.loss for other in requests)
        self.recipe = Recipe(
            plan, fused, low_rank, apart, width == 1 and plan.activations > MANY_ACTIVATIONS
        )

    def _steps(self, request: Train) -> int:
        return len(request.epochs) * len(self._epochs[len(request.rows)])

    def _chain(self, plan: Plan) -> Chain | None:
        """Where one kernel can take each client's steps."""
        space, first, labels = self.planner.space, self.requests[0], self.requests[0].rows.targets
        if (
            not plan.links
            or first.loss
            or first.carry[1:]
            or plan.batch > MOST_ROWS
            or space.settings.augment
        ):
            return None
        plain = space.device.type == "cpu" and space.settings.precision == "float32"
        classes = labels is not None and labels.dtype == torch.int64 and labels.dim() == 1
        if not (plain and classes and is_cross_entropy(space.task, plan.links[-1].outputs[0])):
            return None
        chain = Chain.of(plan.links, first.trained)
        return chain if chain and chain.trained else None

    def _low_rank(self, plan: Plan, fused: frozenset[str]) -> dict[str, int]:
        """The matrices that are cheaper to keep as a shared start plus each client's updates, with their ranks."""
        space, first = self.planner.space, self.requests[0]
        plain = not space.optimiser(first).weight_decay and space.settings.precision == "float32"
        if not plain or first.loss or first.carry[1:] or first.mu or space.device.type != "cpu":
            return {}
        start, steps = first.carry[0], self._steps(first)
        return {
            key: steps * rows
            for key, rows in plan.dense.items()
            if key in fused
            and LowRank.pays(start[key].shape, steps * rows)
            and all(request.carry[0][key] is start[key] for request in self.requests)
        }

    def traits(self) -> Hashable:
        """All that sends requests of one kind through other code. Each combination is verified."""
        recipe, batch = self.recipe, self.recipe.plan.batch
        sizes = (
            min(self._lengths) < batch,
            1 in self._lengths,
            self.width > 1,
            self._steps(self.requests[0]) > 1,
        )
        return batch, bool(self.chain), tuple(recipe.low_rank), recipe.apart, recipe.trims, *sizes

    def sample(self) -> list[Train]:
        """Real batches of up to three clients: the longest, one with the shortest batch, and one that ends early.

        Where clients train one at a time, the second is enough.
        """
        first, shortest = (
            self.requests[0],
            min(self.requests, key=lambda r: min(self._epochs[len(r.rows)])),
        )
        last = len(self._epochs[len(shortest.rows)]) - 1
        steps = (
            {first: (0, 1)[: self._steps(first)], self.requests[-1]: (0,)} if self.width > 1 else {}
        )
        steps[shortest] = (0, last) if last else (0, 1)[: self._steps(shortest)]
        # An anchor at the start pulls with no force.
        anchor = {request: request.anchor and shaken(request.anchor) for request in steps}
        if all(request.anchor is first.anchor for request in self.requests):
            anchor = dict.fromkeys(steps, next(iter(anchor.values())))
        chosen = sorted(steps, key=lambda request: -len(steps[request]))
        return [
            replace(request, only_steps=steps[request], anchor=anchor[request])
            for request in chosen
        ]

    def stack(self, requests: Sequence[Train]) -> Stack | ChainStack:
        if self.chain:
            return ChainStack(self.planner.space, self.chain, requests)
        return (CustomStack if requests[0].step else OptimisedStack)(
            self.planner, self.recipe, requests
        )

    def serve(self, requests: Sequence[Train]) -> Iterator[tuple[Train, Trained]]:
        for part in split_evenly(requests, self.width):
            with native.allowed(self.fast), self._watching(part):
                stack = self.stack(part)
                stack.train()
                results = list(stack.results())
                if not all(end.finite for end in results):
                    raise UnverifiedStack("a stack of it gave values that are not finite")
            del stack
            yield from zip(part, results)

    @contextmanager
    def _watching(self, requests: Sequence[Train]) -> Iterator[None]:
        """A method's own code may keep state only as it would client by client. A stack that fails leaves no trace."""
        first = requests[0]
        if not (first.loss or first.step):
            yield
            return
        fixed = Snapshot(
            [first.step, torch.default_generator, default_generator(self.planner.space.device)]
        )
        mine, others = Snapshot([first.loss]), Snapshot(request.loss for request in requests[1:])
        if opaque := fixed.opaque + mine.opaque + others.opaque:
            raise Unstackable(
                f"its loss or step reads {opaque[0]}, whose state cannot be put back after a trial"
            )
        try:
            yield
            changes = fixed.changes()
            if first.loss and not self.recipe.apart and (changes or mine.changes()):
                raise NotRowWise("state")
            if changes:
                raise Unstackable(
                    f"its {'step' if first.step else 'loss'} changes {changes[0].name}"
                )
            shared = {(id(change.holder), change.name) for change in others.changes()}
            for change in mine.changes():
                if (id(change.holder), change.name) in shared and not mine.is_log(change.holder):
                    raise Unstackable(f"its loss changes {change.name}, which its clients share")
        except BaseException as error:
            for snapshot in (fixed, mine, others):
                snapshot.restore()
            if (
                isinstance(error, Exception)
                and not isinstance(error, Unstackable)
                and _is_methods(error)
            ):
                if first.loss and not self.recipe.apart:
                    raise NotRowWise(first_line(error)) from error
                raise UnverifiedStack(
                    f"its loss or step fails on a stack ({first_line(error)})"
                ) from error
            raise


def _is_methods(error: Exception) -> bool:
    """Whether an error arose in a method's own code, which may simply not accept stacked values."""
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    own = [file for file in files if not any(map(file.is_relative_to, LIBRARIES))]
    return not out_of_memory(error) and not own[-1].is_relative_to(ENGINE)
