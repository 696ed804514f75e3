"""What every stack that trains through a plan does: its passes, its loss and its gradients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedkin.core.weights import Weights
from fedkin.engine.compile.plan import Plan
from fedkin.engine.compile.planner import Planner
from fedkin.engine.compile.rules import StackStep
from fedkin.engine.compile.transcript import custom_backward
from fedkin.engine.context import NetworkOps, require_keys
from fedkin.engine.refusals import NotRowWise, UnverifiedStack
from fedkin.engine.requests import Batch, Train, Trained, qualified_name
from fedkin.engine.stacked.batches import StackBatches
from fedkin.engine.stacked.custom import per_client_loss, row_wise
from fedkin.engine.stacked.custom.contexts import StackedContexts
from fedkin.engine.stacked.custom.per_client_loss import GradientReach, PassTarget
from fedkin.inspection.head_split import View

WHOLE_MODEL = PassTarget(0, "whole")


@dataclass(frozen=True)
class StackRecipe:
    """How the stacks for some requests are built."""

    plan: Plan
    fused: frozenset[str]
    """The matrices that are updated inside the product that would give their gradient."""
    low_rank: dict[str, int]
    """Those of them that are kept as a shared start plus each client's update, with their ranks."""
    loss_per_client: bool
    """Whether a custom loss runs once for each client."""
    trims_short_batches: bool
    """Whether a step of only short batches takes a plan of its own, in place of padding."""


class Stack(NetworkOps):
    """The training of some clients as one computation. A subclass says how a step is taken.

    It is also the `Ops` of a custom loss or step that runs for all of the clients together. Where
    such code asks for something that only one client's batch has, it raises `NotRowWise`.

    Attributes:
        model: The stacked tensors with which the trained networks are run, by `qualified_name`.
    """

    def __init__(self, planner: Planner, recipe: StackRecipe, requests: Sequence[Train]) -> None:
        space = planner.space
        first = requests[0]
        self.planner = planner
        self.space = space
        self.recipe = recipe
        self.requests = requests
        self.layout = first.carry[0].layout
        self.optimiser_settings = space.optimiser(first)
        self.lr = self.optimiser_settings.lr
        self.link = row_wise.row_wise(space.task.link)
        self.parts = first.parts
        self._context = first.context
        self._contexts = StackedContexts(recipe.plan, requests, space.device)
        may_be_random = recipe.plan.is_random or recipe.loss_per_client or len(self.parts) > 1
        self.batches = StackBatches(space, recipe.plan.batch, requests, may_be_random)
        self.model: dict[str, Any] = {}
        self._loss_batch: Batch | None = None
        """The batch of the row-wise loss that is running, if one is."""
        self._pass_outputs: set[Any] = set()
        """The nodes of autograd's graph at which that loss meets the networks' passes."""
        self._reach = GradientReach()

    def train(self) -> None:
        """Take every step, without once waiting for the device."""
        raise NotImplementedError

    def results(self) -> Iterator[Trained]:
        """Yield each client's result. Its tensors may be slices of the stack."""
        raise NotImplementedError

    # What a custom loss or step calls

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the task's loss of each row."""
        if not self.space.task.by_row:
            raise NotRowWise("a criterion that compares rows")
        return row_wise.row_wise(self.space.task.criterion)(logits, targets)

    def augment(self, x: Tensor) -> Tensor:
        """Return a random variation of each row."""
        plain = row_wise.unguarded(x)
        return row_wise.guarded(self.space.inputs.augment(plain, self.batches.augmentation_noise()))

    def draw(self) -> Batch:
        """Return another random batch for each client."""
        return row_wise.guarded_batch(self.batches.draw())

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        """Refuse the call. Only the stack of a custom step can take a gradient."""
        raise NotRowWise("ops.grad")

    @property
    def _leaves(self) -> Sequence[Any]:
        return self._contexts.leaves(self.batches.step.width, in_loss=self._loss_batch is not None)

    def _apply(self, index: int, view: View, x: Tensor) -> Tensor:
        if self._loss_batch is None:
            raise NotRowWise("ops.forward")
        x = row_wise.unguarded(x)
        step = self.batches.step
        target = PassTarget(index, view)
        if len(x) != len(self._loss_batch.x) or not target.accepts(self.space, self.requests[0], x):
            raise NotRowWise("an input that is not shaped like the batch")
        _forbid_custom_backward([x], self._pass_outputs)
        output = self._forward_padded(target, x.unflatten(0, (-1, step.batch)), step.lengths)
        self._pass_outputs.add(output.grad_fn)
        return row_wise.guarded(output)

    # Passes

    def _forward_padded(self, target: PassTarget, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """Apply a network to x [clients, rows, ...], where `lengths` counts the real rows."""
        index, view = target
        network = self.requests[0].networks[index]
        if index:
            require_keys(network, view)
        is_trained = index in self.parts
        plan = self.planner.plan(network.layout.model, is_trained, x.shape[1], lengths, view)
        if not is_trained:
            weights = self._contexts.tensors(index - len(self.parts), self.batches.step.width)
        elif index:
            weights = {key: self.model[qualified_name(index, key)] for key in network}
        else:
            weights = self.model
            if (self.recipe.fused & plan.used) - plan.dense_rows.keys() - plan.embeddings:
                raise UnverifiedStack("its graph changes with the batch's length")
        step = replace(self.batches.step, lengths=lengths, batch=plan.batch)
        return self._run_plan(plan, step, x, weights)

    def _run_plan(self, plan: Plan, step: StackStep, x: Tensor, weights: dict[str, Any]) -> Tensor:
        """Return a plan's outputs in float32, as [clients × rows, ...]."""
        with self.space.model_pass():
            return plan(step, x, weights).flatten(0, 1).float()

    # The loss and its gradients

    def _loss_terms(self, batch: Batch) -> list[Tensor]:
        """Return each term of the loss, for each row of the padded batch."""
        loss = self.requests[0].loss
        if loss is None:
            return [self._task_loss(batch)]
        with self.space.on_device():
            if self.recipe.loss_per_client:
                return per_client_loss.terms(self.batches, self._forward_padded, batch, self._reach)
            self._loss_batch = batch
            terms = row_wise.terms(loss(row_wise.guarded_batch(batch), self))
            self._loss_batch = None
        _forbid_custom_backward(terms, self._pass_outputs)
        self._pass_outputs = set()
        return terms

    def _task_loss(self, batch: Batch) -> Tensor:
        step = self.batches.step
        row_weights = self.batches.row_weights.view(-1, self.batches.size)
        x = batch.x.unflatten(0, row_weights.shape)
        if self.recipe.trims_short_batches and max(2, *step.lengths) < step.batch:
            logits = self._trimmed_logits(x, rows=max(2, *step.lengths))
        else:
            logits = self._run_plan(self.recipe.plan, step, x, self.model)
        return self.space.task.stacked_criterion(logits, batch.y, row_weights)

    def _trimmed_logits(self, x: Tensor, rows: int) -> Tensor:
        """Run the model on only the first `rows` rows of each client, and give the rest zeros."""
        step = self.batches.step
        logits = self._forward_padded(WHOLE_MODEL, x[:, :rows], step.lengths)
        logits = logits.unflatten(0, (-1, rows))
        padding = logits.new_zeros(len(x), step.batch - rows, *logits.shape[2:])
        return torch.cat([logits, padding], 1).flatten(0, 1)

    def _gradients(self, terms: Sequence[Tensor], inputs: list[Tensor]) -> tuple[Any, ...]:
        """Return the gradient of the clients' summed objectives at each input, or else None."""
        row_losses = sum(terms[1:], terms[0])
        if not row_losses.requires_grad or not inputs:
            raise UnverifiedStack("no gradient reaches what it trains")
        # It must be a scalar, since autograd loads sympy if it is given a gradient to start from.
        objective = row_losses.dot(self.batches.row_weights.to(row_losses.dtype))
        if self.recipe.loss_per_client and not self.requests[0].step:
            gradients = _full_backward(objective, inputs)
        else:
            gradients = torch.autograd.grad(objective, inputs, allow_unused=True)
        if self._reach.was_uneven():  # torch's optimisers would skip those clients' step.
            raise UnverifiedStack("its loss gives the model no gradient on some batches")
        return gradients


def _forbid_custom_backward(results: Sequence[Tensor], stop: set[Any]) -> None:
    """Raise `NotRowWise` for a custom `autograd.Function`, whose backward pass may mix rows."""
    function = custom_backward(results, stop)
    if function:
        raise NotRowWise(function)


def _full_backward(objective: Tensor, inputs: list[Tensor]) -> tuple[Any, ...]:
    """Return the gradients at `inputs`, and also give one to any parameter that the loss holds."""
    for tensor in inputs:
        tensor.retain_grad()
    objective.backward()
    gradients = tuple(tensor.grad for tensor in inputs)
    for tensor in inputs:
        tensor.grad = None
    return gradients
