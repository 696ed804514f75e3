"""Checks and completes the request that `Trainer.train` makes of the engine."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from operator import or_

from fedkin.core.layout import LOOSE
from fedkin.core.settings import OptimiserSettings
from fedkin.core.weights import Weights
from fedkin.engine.context import require_known
from fedkin.engine.requests import Train


def choose_optimiser(
    usual: OptimiserSettings, optimizer: str | None, lr: float | None
) -> OptimiserSettings:
    """Return the run's optimiser or a plain one of another kind, at the rate `lr` if given."""
    if optimizer not in (None, "sgd", "adam", "adamw") or (lr or 0) < 0:
        raise ValueError(
            f"optimizer must be sgd, adam or adamw, and lr at least 0, not {optimizer!r} and {lr}."
        )
    chosen = OptimiserSettings(usual.lr, optimizer) if optimizer else usual
    return chosen if lr is None else chosen._replace(lr=lr)


def frozen_keys(weights: Weights | tuple[Weights, ...], frozen: Iterable[str]) -> frozenset[str]:
    """Return the keys of the first model's tensors that `frozen` stands for."""
    if not frozen:
        return frozenset()
    first = weights if isinstance(weights, Weights) else weights[0]
    return frozenset(first.keys_named(frozen))


def require_compatible_arguments(request: Train, has_step: bool) -> None:
    """Refuse arguments of `train` that cannot go together.

    Args:
        request: The request, whose `step` is the method's `step` or else its `gradient`.
        has_step: Whether the method gave a `step`.
    """
    if request.step and (request.mu or request.frozen):
        raise TypeError(
            "A custom step or gradient applies its own proximal term and frozen layers."
        )
    if request.descends and (has_step or not isinstance(request.start, Weights)):
        raise TypeError("`gradient` is for one `Weights`, and cannot go with `step`.")
    if has_step and {part.layout.model for part in request.carry} - {request.model, LOOSE.model}:
        raise TypeError(
            "A step carries weights of one model, and loose ones."
            " A `loss` can train several models."
        )
    if request.mu and request.anchor is None:
        raise TypeError("`mu` needs an `anchor`.")


def join_pieces(request: Train) -> Train:
    """Make one model of several pieces, with all but the first piece frozen."""
    whole = reduce(or_, reversed(request.carry))
    frozen = request.frozen.union(whole.without(request.carry[0]))
    return replace(request, start=whole, frozen=frozen)


def require_known_tensors(request: Train) -> None:
    """Refuse the names of tensors that training would pass over in silence."""
    model = request.networks[0]
    if len(model) > len(model.layout.keys):
        require_known(model, model.layout, "the weights")
    if request.frozen:
        require_known(request.frozen, model.layout, "`frozen`")
    anchor = request.anchor
    if anchor is not None:
        anchored = [part for part in request.carry if part.layout.model == anchor.layout.model]
        require_known(anchor, (anchored or request.carry)[0].layout, "`anchor`")


def trains_nothing(request: Train) -> bool:
    """Return whether a request has no epoch, no row, or no parameter that is not frozen."""
    if not request.epochs or not len(request.rows):
        return True
    return bool(request.frozen) and not request.trained
