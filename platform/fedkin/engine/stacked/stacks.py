"""Trains many clients as one computation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedkin.core import trees
from fedkin.core.weights import Weights
from fedkin.engine.compile.plan import Plan
from fedkin.engine.compile.planner import Planner
from fedkin.engine.compile.rules import Pass
from fedkin.engine.compile.transcript import own_backward
from fedkin.engine.context import Passes, require_keys
from fedkin.engine.kernels.dense import Dense, LowRank, Table
from fedkin.engine.refusals import NotRowWise, UnverifiedStack
from fedkin.engine.requests import Batch, Train, Trained, name_in
from fedkin.engine.stacked.batches import StackBatches
from fedkin.engine.stacked.custom import per_client_loss, row_wise
from fedkin.engine.stacked.custom.contexts import StackedContexts
from fedkin.engine.stacked.custom.lazy_weights import StackedWeights
from fedkin.engine.stacked.custom.per_client_loss import Target
from fedkin.engine.stacked.optimizers import StackedOptimizer
from fedkin.engine.stacked.results import Slot, StackResult
from fedkin.engine.stacked.sizing import stack
from fedkin.inspection.head_split import View


@dataclass(frozen=True)
class Recipe:
    """How the stacks of some requests are built."""

    plan: Plan
    fused: frozenset[str]
    """The matrices that are updated inside the product that would give their gradient."""
    low_rank: dict[str, int]
    """Of those, the ones kept as a shared start plus each client's updates, with their ranks."""
    apart: bool
    """Whether a custom loss runs once for each client."""
    trims: bool
    """Whether a step of short batches alone takes a plan of its own, in place of padding."""


class Stack(Passes):
    """Some clients' training. It is also the `Ops` of a custom loss or step that runs for all of them together."""

    def __init__(self, planner: Planner, recipe: Recipe, requests: Sequence[Train]) -> None:
        self.planner, self.space, self.recipe, self.requests = (
            planner,
            planner.space,
            recipe,
            requests,
        )
        self.optimiser, self.parts, self._context = (
            self.space.optimiser(requests[0]),
            requests[0].parts,
            requests[0].context,
        )
        self.lr, self.link = self.optimiser.lr, row_wise.row_wise(self.space.task.link)
        self.layout, self.given = (
            requests[0].carry[0].layout,
            StackedContexts(recipe.plan, requests, self.space.device),
        )
        random = recipe.plan.random or recipe.apart or len(self.parts) > 1
        self.feed = StackBatches(self.space, recipe.plan.batch, requests, random)
        self.model: dict[str, Any] = {}
        self._batch: Batch | None = None
        """The batch whose loss is being taken."""
        self._passes: set[Any] = set()
        """Where that loss's graph meets the model's."""
        self._reach = per_client_loss.Reach()

    def train(self) -> None:
        """Take every step, without once waiting for the device."""
        raise NotImplementedError

    def results(self) -> Iterator[Trained]:
        """Each client's result, on the CPU. Its tensors may be slices of the stack."""
        raise NotImplementedError

    @property
    def _leaves(self) -> Sequence[Any]:
        return self.given.leaves(self.feed.step.width, self._batch is not None)

    def _apply(self, place: int, view: View, x: Tensor) -> Tensor:
        if self._batch is None:
            raise NotRowWise("ops.forward")
        x, (step, target) = row_wise.unguarded(x), (self.feed.step, Target(place, view))
        if len(x) != len(self._batch.x) or not target.takes(self.space, self.requests[0], x):
            raise NotRowWise("an input that is not shaped like the batch")
        if own := own_backward([x], self._passes):
            raise NotRowWise(own)
        output = self._forward_padded(target, x.unflatten(0, (-1, step.batch)), step.lengths)
        self._passes.add(output.grad_fn)
        return row_wise.guarded(output)

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not self.space.task.by_row:
            raise NotRowWise("a criterion that compares rows")
        return row_wise.row_wise(self.space.task.criterion)(logits, targets)

    def augment(self, x: Tensor) -> Tensor:
        return row_wise.guarded(self.space.inputs.augment(row_wise.unguarded(x), self.feed.noise()))

    def draw(self) -> Batch:
        return row_wise.guarded_batch(self.feed.draw())

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        raise NotRowWise("ops.grad")

    def _forward_padded(self, target: Target, x: Tensor, lengths: Sequence[int]) -> Tensor:
        (place, view), step, weights = target, self.feed.step, self.model
        network = self.requests[0].networks[place]
        if place:
            require_keys(network, view)
        plan = self.planner.plan(
            network.layout.model, place in self.parts, x.shape[1], lengths, view
        )
        if place not in self.parts:
            weights = self.given.tensors(place - len(self.parts), step.width)
        elif place:
            weights = {key: self.model[name_in(place, key)] for key in network}
        elif (self.recipe.fused & plan.used) - plan.dense.keys() - plan.tables:
            raise UnverifiedStack("its graph changes with the batch's length")
        return self._pass(plan, Pass(lengths, plan.batch, step.generators), x, weights)

    def _pass(self, plan: Plan, step: Pass, x: Tensor, weights: dict[str, Any]) -> Tensor:
        with self.space.model_pass():
            return plan(step, x, weights).flatten(0, 1).float()

    def _own_loss(self, batch: Batch) -> Tensor:
        """The task's, for each row."""
        plan, step, shares = (
            self.recipe.plan,
            self.feed.step,
            self.feed.shares.view(-1, self.feed.size),
        )
        x = batch.x.unflatten(0, shares.shape)
        if self.recipe.trims and (rows := max(2, *step.lengths)) < step.batch:
            logits = self._forward_padded(Target(0, "whole"), x[:, :rows], step.lengths).unflatten(
                0, (-1, rows)
            )
            logits = torch.cat(
                [logits, logits.new_zeros(len(x), step.batch - rows, *logits.shape[2:])], 1
            ).flatten(0, 1)
        else:
            logits = self._pass(plan, step, x, self.model)
        return self.space.task.stacked_criterion(logits, batch.y, shares)

    def _terms(self, batch: Batch) -> list[Tensor]:
        loss = self.requests[0].loss
        if loss is None:
            return [self._own_loss(batch)]
        with self.space.on_device():
            if self.recipe.apart:
                return per_client_loss.terms(self.feed, self._forward_padded, batch, self._reach)
            self._batch = batch
            terms, self._batch = row_wise.terms(loss(row_wise.guarded_batch(batch), self)), None
        passes, self._passes = self._passes, set()
        if own := own_backward(terms, passes):
            raise NotRowWise(own)
        return terms

    def _gradients(self, terms: Sequence[Tensor], at: list[Tensor]) -> tuple[Any, ...]:
        total = sum(terms[1:], terms[0])
        if not total.requires_grad or not at:
            raise UnverifiedStack("no gradient reaches what it trains")
        total = total.dot(
            self.feed.shares.to(total.dtype)
        )  # given a gradient to start from, autograd would load sympy
        if (
            self.recipe.apart and not self.requests[0].step
        ):  # the loss may hold parameters of its own
            for value in at:
                value.retain_grad()
            total.backward()
            gradients = tuple(value.grad for value in at)
            for value in at:
                value.grad = None
        else:
            gradients = torch.autograd.grad(total, at, allow_unused=True)
        if self._reach.uneven():  # torch's optimisers would skip those clients' step
            raise UnverifiedStack("its loss gives the model no gradient on some batches")
        return gradients


class OptimisedStack(Stack):
    """Training by the run's optimiser."""

    def __init__(self, planner: Planner, recipe: Recipe, requests: Sequence[Train]) -> None:
        super().__init__(planner, recipe, requests)
        first, starts = requests[0], [request.carry[0] for request in requests]
        plan, device = recipe.plan, self.space.device
        self.tensors = {
            key: stack(plan, key, starts, device) for key in starts[0] if key not in recipe.low_rank
        }
        for place in self.parts[1:]:
            column = [request.carry[place] for request in requests]
            self.tensors |= {
                name_in(place, key): stack(plan, key, column, device) for key in column[0]
            }
        self.dense: dict[str, Dense] = {
            k: LowRank(starts[0][k], len(starts), r) for k, r in recipe.low_rank.items()
        }
        self.dense |= {
            k: (Table if k in plan.tables else Dense)(x)
            for k, x in self.tensors.items()
            if k in recipe.fused
        }
        self.leaves = [key for key in first.trained if key not in self.dense]
        shared = all(request.anchor is first.anchor for request in requests)
        anchors = [request.anchors for request in (requests[:1] if shared else requests)]
        self.anchors = {
            key: stack(plan, key, anchors, device) for key in first.trained if key in anchors[0]
        }

    def train(self) -> None:
        settings, mu, width = self.optimiser, self.requests[0].mu, 0
        optimizer = StackedOptimizer(settings, mu, self.anchors)
        for batch in self.feed:
            if width != self.feed.step.width:
                width = self.feed.step.width
                self.model = {
                    key: value[:width].detach() for key, value in self.tensors.items()
                } | self.dense
                leaves = [self.model[key].requires_grad_() for key in self.leaves]
            terms = self._terms(batch)
            self.feed.record(terms)
            gradients = iter(
                self._gradients(terms, leaves + [y for d in self.dense.values() for y in d.outputs])
            )
            with torch.no_grad():
                reached = {
                    key: gradient
                    for key, gradient in zip(self.leaves, gradients)
                    if gradient is not None
                }
                optimizer.step({key: self.model[key] for key in reached}, list(reached.values()))
                for key, dense in self.dense.items():
                    pull = self.lr * mu if key in self.anchors else 0.0
                    keep = 1 - self.lr * settings.weight_decay - pull
                    if (
                        dense.descend([next(gradients) for _ in dense.outputs], self.lr, keep)
                        and pull
                    ):
                        dense.weight[:width].add_(self.anchors[key][:width], alpha=pull)

    def results(self) -> Iterator[Trained]:
        frozen = self.requests[0].frozen - self.layout.buffers
        low_rank = {key: dense for key, dense in self.dense.items() if isinstance(dense, LowRank)}
        for matrix in low_rank.values():
            matrix.close()
        first, *others = self.requests[0].carry
        changed = {
            key: value for key, value in self.tensors.items() if key in first and key not in frozen
        }
        ends = StackResult([request.carry[0] for request in self.requests], changed, low_rank)
        for slot, (terms, finite) in enumerate(zip(self.feed.mean_losses(), ends.surely_finite())):
            end = Slot(ends, slot)
            more = [
                Weights(
                    {key: self.tensors[name_in(place, key)][slot].cpu() for key in part},
                    part.layout,
                )
                for place, part in enumerate(others, 1)
            ]
            yield Trained(
                (end, *more), terms, trees.is_finite([terms, more, None if finite else end])
            )


class CustomStack(Stack):
    """Training by a method's own step, or by the optimiser on its own gradient."""

    def __init__(self, planner: Planner, recipe: Recipe, requests: Sequence[Train]) -> None:
        super().__init__(planner, recipe, requests)
        device = self.space.device
        self.carry = tuple(
            StackedWeights(
                {key: stack(recipe.plan, key, column, device) for key in column[0]},
                column[0].layout,
                len(column),
                device,
            )
            for column in zip(*(request.carry for request in requests))
        )
        own = [part for part in reversed(self.carry) if part.layout.model == self.layout.model]
        self.start = {key: value for part in own for key, value in part.tensors.items()}
        self.buffers = {key: self.start[key] for key in self.layout.buffers}
        self.finished: dict[int, tuple[StackedWeights, ...]] = {}
        self.pending: Batch | None = None

    def train(self) -> None:
        step, single, width = (
            self.requests[0].step,
            isinstance(self.requests[0].start, Weights),
            len(self.requests),
        )
        assert step
        optimizer = StackedOptimizer(self.optimiser, 0.0, {}) if self.requests[0].descends else None
        for batch in self.feed:
            if width != self.feed.step.width:
                self.finished |= dict.fromkeys(range(self.feed.step.width, width), self.carry)
                width = self.feed.step.width
                self.carry = tuple(part.narrow(width) for part in self.carry)
                self.start = {key: value[:width] for key, value in self.start.items()}
            self.pending = row_wise.guarded_batch(batch)
            with self.space.on_device():
                result = step(self.carry[0] if single else self.carry, self.pending, self)
            results = tuple(
                self.carry[0].adopt(part).evaluated() for part in ((result,) if single else result)
            )
            if optimizer:
                slopes = {
                    key: x for key, x in results[0].tensors.items() if key not in self.buffers
                }
                optimizer.step(
                    {key: self.carry[0].tensors[key] for key in slopes}, list(slopes.values())
                )
            else:
                self.carry = results

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        counts, width, weights = (
            batch is self.pending,
            self.feed.step.width,
            self.carry[0].adopt(weights),
        )
        leaves = {
            key: value.detach().requires_grad_()
            for key, value in weights.tensors.items()
            if key not in self.buffers
        }
        buffers = {
            key: value[:width] if counts else value[:width].clone()
            for key, value in self.buffers.items()
        }
        self.model = (
            self.start | ({} if fixed is None else weights.adopt(fixed).tensors) | leaves | buffers
        )
        terms = self._terms(
            Batch(row_wise.unguarded(batch.x, self.feed.batch.x), row_wise.unguarded(batch.y))
        )
        if counts:
            self.pending = None
            self.feed.record(terms)
        gradients = zip(leaves.items(), self._gradients(terms, list(leaves.values())))
        slopes = {
            key: torch.zeros_like(value) if slope is None else slope
            for (key, value), slope in gradients
        }
        return weights | StackedWeights(slopes, self.layout, width, self.space.device)

    def results(self) -> Iterator[Trained]:
        for slot, terms in enumerate(self.feed.mean_losses()):
            carry = tuple(
                Weights(
                    {key: self.buffers.get(key, x)[slot].cpu() for key, x in part.tensors.items()},
                    part.layout,
                )
                for part in self.finished.get(slot, self.carry)
            )
            yield Trained(carry, terms, trees.is_finite([terms, carry]))
