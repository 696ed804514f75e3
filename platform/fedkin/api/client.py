"""What a method's client code works with."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, MutableMapping
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.api.scenario import Scenario
from fedkin.core import lending, seeding
from fedkin.core.conditions import ConditionRefused
from fedkin.core.layout import LOOSE
from fedkin.core.rows import Rows
from fedkin.core.settings import OptimiserSettings
from fedkin.core.weights import Weights
from fedkin.engine.context import NO_CONTEXT, Context, require_keys, require_known
from fedkin.engine.requests import DpSgdSettings, Inspect, Loss, Predict, Step, Train, Trained
from fedkin.inspection.handling import tensors_of
from fedkin.privacy.sealed import ROW, SealedRows, SealedTrained
from fedkin.rounds.client_call import ClientCall, Diverged
from fedkin.tasks.task import Task


class Trainer:
    """Trains and applies models. A client is one, and `Federation.trainer` gives the server one."""

    def __init__(self, scenario: Scenario, round: int, name: object) -> None:
        self._scenario, self._round, self._name = scenario, round, name
        self.batch, self.classes = scenario.train.batch, scenario.task.classes
        self.task = scenario.task
        """What is learned. `task.link(logits)` gives probabilities, or their like."""
        self.round, self.epochs = round, scenario.train.epochs
        self.optimiser = scenario.train.optimiser(round)
        """This round's `lr`, and the run's `optimizer`, `momentum`, `weight_decay` and `clip_norm`."""
        self.lr = self.optimiser.lr
        self._turn: ClientCall | None = None

    def initial_weights(self, model: str | None = None, draw: int = 0) -> Weights:
        """As `Federation.initial_weights`. They follow from the seed, so they are no traffic."""
        return lending.lend(self._scenario.initial(model, draw))

    @cached_property
    def public(self) -> Rows:
        """The unlabelled pool that everyone holds."""
        return Rows(self._scenario.population.pool.copy())

    @cached_property
    def rows(self) -> Rows:
        raise TypeError("The server has no rows of its own; pass `rows`.")

    def rng(self, purpose: str, *, fixed: bool = False) -> np.random.Generator:
        """The stream of this trainer, round and purpose, from its start. A `fixed` one is the same in every round."""
        return seeding.rng(
            self._scenario.seed, "fixed" if fixed else self._round, self._name, purpose
        )

    async def train(
        self,
        weights: Weights | tuple[Weights, ...],
        *,
        rows: Rows | None = None,
        epochs: int | None = None,
        first_epoch: int = 0,
        stream: str = "train",
        mu: float = 0.0,
        anchor: Weights | None = None,
        frozen: Iterable[str] = (),
        loss: Loss | None = None,
        step: Step | None = None,
        extra: Rows | None = None,
        gradient: Step | None = None,
        context: Any = None,
        lr: float | None = None,
        optimizer: Literal["sgd", "adam", "adamw"] | None = None,
    ) -> Trained:
        """Train from `weights` with a fresh optimiser, by default on the client's rows for `train.epochs`.

        Calls with the same `stream` in one round see the same batches. `mu` and `anchor` add (μ/2)‖w − anchor‖².
        `frozen` has the `Weights`, or the names of layers, that stay as they are. `loss(batch, ops)` gives a scalar or
        each row's loss, or a tuple of such terms; with a tuple of weights, it trains them all. `gradient(weights,
        batch, ops)` gives the optimiser its gradient. `step(weights, batch, ops)` replaces the optimiser, and may carry
        a tuple of weights. All three find `context` in `ops.context`. `lr` is the rate for this call, and `optimizer`
        a plain one in place of the run's.
        """
        weights = lending.take_back(weights)
        anchor = lending.take_back(anchor)
        count = self._scenario.train.epochs if epochs is None else epochs
        if optimizer not in (None, "sgd", "adam", "adamw") or (lr or 0) < 0:
            raise ValueError(
                f"optimizer must be sgd, adam or adamw, and lr at least 0, not {optimizer!r} and {lr}."
            )
        optimiser = OptimiserSettings(self.lr, optimizer) if optimizer else self.optimiser
        rows, private = self.rows if rows is None else rows, None
        key: tuple[object, ...] = (self._scenario.seed, self._round, self._name, stream)
        if isinstance(rows, SealedRows) or isinstance(extra, SealedRows):
            if loss or step or gradient or not isinstance(rows, SealedRows):
                raise ConditionRefused(ROW, "its clients train by a loss or a step of their own")
            conditions, late = (
                self._scenario.conditions,
                self._name in self._scenario.population.newcomers,
            )
            assert self._turn and conditions.privacy
            private = DpSgdSettings(
                conditions.privacy.clip, conditions.newcomer_noise if late else conditions.noise
            )
            rows, key = (
                rows.inside,
                (*key, self._turn.serial, self._turn.work.private_steps),
            )  # no draw comes twice
        request = Train(
            weights,
            rows,
            key,
            range(first_epoch, first_epoch + count),
            mu,
            anchor if mu else None,
            _frozen_keys(weights, frozen),
            loss,
            step or gradient,
            extra,
            context=NO_CONTEXT if context is None else Context(context),
            optimiser=optimiser if lr is None else optimiser._replace(lr=lr),
            descends=gradient is not None,
            private=private,
            people=self._scenario.conditions.people_of(rows.index) if private else None,
        )
        if request.step and (mu or request.frozen):
            raise TypeError(
                "A custom step or gradient applies its own proximal term and frozen layers."
            )
        if gradient and (step or not isinstance(weights, Weights)):
            raise TypeError("`gradient` is for one `Weights`, and cannot go with `step`.")
        if step and {part.layout.model for part in request.carry} - {request.model, LOOSE.model}:
            raise TypeError(
                "A step carries weights of one model, and loose ones. A `loss` can train several models."
            )
        first, *others = request.carry
        if (
            others
            and not step
            and not (loss and len(first) == len(self._scenario.models[request.model].initial))
        ):
            whole = reduce(
                or_, reversed(request.carry)
            )  # pieces of one model, of which the first is trained
            request = replace(
                request, start=whole, frozen=request.frozen.union(whole.without(first))
            )
        if mu and anchor is None:
            raise TypeError("`mu` needs an `anchor`.")
        require_keys(request.networks[0], "whole")
        _require_known_tensors(request)
        if not count or not len(request.rows) or (request.frozen and not request.trained):
            return Trained(lending.lend((first, *others)), ())
        steps = count * self._scenario.train.steps(len(rows))
        if self._turn and self._turn.serial is not None:
            own = not len(self.public) or rows.index[0] not in self.public.index
            self._turn.count(
                **{"rows" if own else "other_rows": count * len(rows)},
                private_steps=steps * bool(private),
            )
        trained: Trained = await request
        if len(request.carry) <= len(others):
            trained = replace(trained, carry=(trained.weights.only(first),))
        request.context.require_unchanged()
        if not trained.finite:
            raise Diverged
        if self._turn:
            self._turn.trained(request, trained, steps, counts_as_loss=stream == "train")
            self._turn.count_passes(self._own_passes(request))
        trained = Trained(tuple(map(lending.LentWeights, trained.carry)), trained.terms)
        return SealedTrained(trained) if private else trained

    def _own_passes(self, request: Train) -> float:
        """Count how often a request trains a model through the client's own rows. Each whole model counts."""
        if request.optimiser and not request.optimiser.lr:
            return 0.0
        own_share = self._own_share(request.rows)
        if request.extra is not None:  # each step may draw a second batch from these
            own_share = max(own_share, self._own_share(request.extra))
        passes = len(request.epochs) * own_share * len(request.rows) / len(self.rows)
        if len(request.carry) == 1:
            return passes
        whole_models = sum(map(self._is_whole_model, request.carry))
        return passes * max(1, whole_models)

    def _own_share(self, rows: Rows) -> float:
        """Return the share of these rows that are not from the public pool."""
        if rows is self.rows or not len(self.public):
            return 1.0
        return 1 - float(np.isin(rows.index, self.public.index).mean())

    def _is_whole_model(self, weights: Weights) -> bool:
        name = weights.layout.model
        return name in self._scenario.dealt and len(weights) == len(
            self._scenario.models[name].initial
        )

    async def predict(self, weights: Weights, rows: Rows | None = None) -> Tensor:
        """Logits [rows, classes, ...] in eval mode."""
        return await self._output(
            Predict(lending.take_back(weights), self.rows if rows is None else rows)
        )

    async def features(self, weights: Weights, rows: Rows | None = None) -> Tensor:
        """What the last layer reads, [rows, width], in eval mode."""
        rows = self.rows if rows is None else rows
        return await self._output(Predict(lending.take_back(weights), rows, "features"))

    async def _output(self, request: Predict) -> Tensor:
        model = self._scenario.models[request.model]
        if request.weights.keys() != model.initial.keys():
            require_keys(Weights(dict.fromkeys(request.weights), model.layout), "whole")  # type: ignore[arg-type]
            require_known(request.weights, model.layout, "the weights")
        return (
            await request
            if len(request.rows.index)
            else torch.zeros(0, *model.view(request.view).output_shape)
        )

    async def loss(self, weights: Weights, rows: Rows | None = None) -> float:
        """The mean loss in eval mode."""
        rows = self.rows if rows is None else rows
        pieces = (
            [rows]
            if len(self.pieces(len(rows))) == 1
            else [rows[piece] for piece in self.pieces(len(rows))]
        )
        return float(
            torch.cat(
                [self.task.criterion(await self.predict(weights, x), x.labels) for x in pieces]
            ).mean()
        )

    def pieces(self, count: int) -> list[slice]:
        """Of so many rows, those whose logits can be held together. Only a vocabulary makes more than one."""
        step = self.task.rows_at_once(self._scenario.population.inputs.stored.shape[1:])
        return [slice(start, start + step) for start in range(0, max(count, 1), step)]

    async def grad(self, weights: Weights, rows: Rows | None = None) -> Weights:
        """The gradient of the mean loss in eval mode, on `rows` as one batch."""
        rows = self.rows if rows is None else rows
        weights = lending.take_back(weights)
        require_keys(weights, "whole")
        function = partial(_gradient, self._scenario.task, weights.parameters(), rows.labels)
        return await Inspect(weights, (rows,), function)


def _frozen_keys(weights: Weights | tuple[Weights, ...], frozen: Iterable[str]) -> frozenset[str]:
    first = weights if isinstance(weights, Weights) else weights[0]
    return frozenset(first.keys_named(frozen)) if frozen else frozenset()


def _require_known_tensors(request: Train) -> None:
    """Refuse the names that training would pass over in silence."""
    model = request.networks[0]
    if len(model) > len(model.layout.keys):
        require_known(model, model.layout, "the weights")
    if request.frozen:
        require_known(request.frozen, model.layout, "`frozen`")
    if request.anchor is not None:
        anchored = [
            part for part in request.carry if part.layout.model == request.anchor.layout.model
        ]
        require_known(request.anchor, (anchored or request.carry)[0].layout, "`anchor`")


def _gradient(
    task: Task, weights: Weights, labels: Tensor, module: nn.Module, x: Tensor
) -> Weights:
    tensors = tensors_of(module)
    loss = task.criterion(module(x), labels.to(x.device)).mean()
    gradients = torch.autograd.grad(loss, [tensors[key] for key in weights], materialize_grads=True)
    return Weights(
        {key: gradient.cpu() for key, gradient in zip(weights, gradients)}, weights.layout
    )


class Client(Trainer):
    """One client during one call."""

    def __init__(
        self,
        scenario: Scenario,
        round: int,
        id: int,
        state: MutableMapping[str, Any],
        turn: ClientCall,
    ) -> None:
        # The central trainer shares client 0's streams, so that with one client it is `local`.
        super().__init__(scenario, round, max(id, 0))
        self.id = id
        self.state = state
        """What this client keeps between rounds. Read-only while it is scored."""
        self.initial: Weights = lending.LentWeights(scenario.model_of(id).initial)
        """θ_0 of this client's architecture."""
        self._turn: ClientCall = turn

    @cached_property
    def rows(self) -> Rows:
        """The client's labelled training rows."""
        population, conditions = (
            self._scenario.population.at(self._round),
            self._scenario.conditions,
        )
        rows = population.labelled(population.index(self.id, "train").copy())
        if (
            conditions.faulty
            and conditions.faulty.kind == "label-flip"
            and self.id in population.faulty
        ):
            rows = rows.labelled(self.classes - 1 - rows.labels)
        private = (
            conditions.unit == "row" and not conditions.silent and self._turn.serial is not None
        )
        return SealedRows(rows) if private else rows

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def steps(self) -> int:
        """The batches of one ordinary call of `train`."""
        return self.epochs * self._scenario.train.steps(self.size)

    @property
    def step_weights(self) -> list[float]:
        """The factor on the mean loss of each of those batches. `train.short_batch` lowers that of a short one."""
        return self.epochs * self._scenario.train.step_weights(self.size)

    @cached_property
    def counts(self) -> Tensor:
        """Its training rows of each class, as floats."""
        if not self.task.has_classes:
            raise TypeError(f"There are no classes in {self.task.name}.")
        return torch.bincount(self.rows.labels.flatten(), minlength=self.classes).float()

    def some(self, count: int, purpose: str) -> Rows:
        """A random `count` of the training rows, or all if there are fewer."""
        return self.rows[self.rng(purpose).permutation(self.size)[:count]]

    def send(
        self,
        weights: Weights,
        *,
        to: Hashable = None,
        weight: float | None = None,
        mask: Weights | None = None,
    ) -> None:
        """Add to the server's weighted mean named `to`. The weight is the client's size unless given.

        With a `mask` of ones and zeros, only those entries are sent, and each is averaged over those who sent it.
        """
        if not isinstance(weights, Weights):
            raise TypeError(
                f"`send` takes Weights, such as Weights({{'count': tensor}}), not {weights!r:.60}."
            )
        if weight is not None and not 0 <= weight < math.inf:
            raise ValueError(f"An upload's weight must be a number from 0, not {weight}.")
        if mask is not None and (
            weights.parameters().keys() - mask.keys() or (mask * mask - mask).norm()
        ):
            raise ValueError(
                "A mask has a 1 or a 0 for each entry of the parameters that are sent."
            )
        share = self.size if weight is None else weight
        self._turn.send(lending.take_back(weights), to, share, lending.take_back(mask))

    def log(self, **values: float) -> None:
        """Diagnostics, which are not traffic. The round's row gets each one's mean over the clients."""
        for name, value in values.items():
            self._turn.log(name, float(value))
