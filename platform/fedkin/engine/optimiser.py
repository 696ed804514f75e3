"""The update rule and the proximal term, for every path on which clients train.

A step adds the proximal term's gradient, clips, and then applies SGD or Adam. `LocalOptimiser`
takes it for one client, and `StackedOptimiser` for a stack. Both call torch's functional
optimisers, because its optimiser classes load the compiler, which takes seconds. `FusedSgd` is the
same step for the code that updates a weight without ever forming its gradient.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedkin.core.settings import OptimiserSettings
from fedkin.core.uploads import all_placed
from fedkin.engine.requests import Train, part_of


class ProximalTerm(NamedTuple):
    """The penalty μ/2 · ‖w − anchor‖² on each parameter that has an anchor."""

    mu: float
    anchors: Mapping[str, Tensor]
    """The anchors by their parameters' names. For a stack, each is [clients or 1, ...]."""

    @classmethod
    def of(cls, request: Train, device: torch.device) -> "ProximalTerm":
        """Return one client's term, with the anchors of its trained parameters on `device`."""
        trained = set(request.trained)
        anchors = {name: anchor for name, anchor in request.anchors.items() if name in trained}
        return cls(request.mu, all_placed(anchors, device))

    def add_to(self, gradient: Tensor, weight: Tensor, anchor: Tensor, in_place: bool) -> Tensor:
        """Return `gradient` plus the penalty's gradient, μ · (weight − anchor)."""
        add = gradient.add_ if in_place else gradient.add
        return add(weight - anchor, alpha=self.mu)


NO_PROXIMAL_TERM = ProximalTerm(0.0, {})


@dataclass
class ParameterState:
    """What the optimiser remembers about one parameter from step to step."""

    velocity: Tensor | None = None
    """SGD's momentum buffer."""
    moments: list[Tensor] = field(default_factory=list)
    """Adam's first and second moments, and under AMSGrad the largest second moment so far."""
    steps: Tensor | None = None
    """The number of steps that Adam has taken."""

    @classmethod
    def initial(cls, weight: Tensor, settings: OptimiserSettings) -> "ParameterState":
        """Return the state of a parameter before its first step."""
        if settings.optimizer == "sgd":
            return cls()
        count = 3 if settings.amsgrad else 2
        moments = [torch.zeros_like(weight) for _ in range(count)]
        return cls(moments=moments, steps=torch.zeros(()))

    def narrow(self, width: int) -> None:
        """Keep only the first `width` clients of a stacked parameter's state."""
        if self.velocity is not None:
            self.velocity = self.velocity[:width]
        self.moments = [moment[:width] for moment in self.moments]


def _update(
    settings: OptimiserSettings,
    weights: list[Tensor],
    gradients: list[Tensor],
    states: list[ParameterState],
) -> None:
    """Apply the update rule, which changes `weights` and `states` in place."""
    if settings.optimizer == "sgd":
        _sgd_update(settings, weights, gradients, states)
    else:
        _adam_update(settings, weights, gradients, states)


def _sgd_update(
    settings: OptimiserSettings,
    weights: list[Tensor],
    gradients: list[Tensor],
    states: list[ParameterState],
) -> None:
    velocities = [state.velocity for state in states]
    sgd(
        weights,
        gradients,
        velocities,
        has_sparse_grad=any(gradient.is_sparse for gradient in gradients),
        lr=settings.lr,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        dampening=0,
        nesterov=False,
        maximize=False,
    )
    # In a parameter's first step, torch puts a new buffer into the list.
    for state, velocity in zip(states, velocities):
        state.velocity = velocity


def _adam_update(
    settings: OptimiserSettings,
    weights: list[Tensor],
    gradients: list[Tensor],
    states: list[ParameterState],
) -> None:
    if any(gradient.is_sparse for gradient in gradients):
        raise RuntimeError("Adam does not support sparse gradients")
    steps: list[Any] = [state.steps for state in states]
    adam(
        weights,
        gradients,
        exp_avgs=[state.moments[0] for state in states],
        exp_avg_sqs=[state.moments[1] for state in states],
        max_exp_avg_sqs=[state.moments[2] for state in states] if settings.amsgrad else [],
        state_steps=steps,
        has_complex=any(weight.is_complex() for weight in weights),
        decoupled_weight_decay=settings.optimizer == "adamw",
        amsgrad=settings.amsgrad,
        beta1=0.9,
        beta2=0.999,
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        eps=1e-8,
        maximize=False,
    )


class LocalOptimiser:
    """A fresh optimiser for one client. It reads each parameter's gradient from its `grad`.

    Args:
        parts: The parameters of each model that is trained, by names that are unique among all
            parts. Each part's gradient is clipped by itself.
        settings: The update rule and its hyperparameters.
        proximal: The penalty whose gradient is added before clipping.
    """

    def __init__(
        self,
        parts: Sequence[Mapping[str, Tensor]],
        settings: OptimiserSettings,
        proximal: ProximalTerm = NO_PROXIMAL_TERM,
    ) -> None:
        self.parameters = {name: value for part in parts for name, value in part.items()}
        self._parts = [list(part.values()) for part in parts]
        self._settings = settings
        self._proximal = proximal
        self._states: dict[str, ParameterState] = {}

    def zero_grad(self) -> None:
        """Forget every parameter's gradient."""
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient. Their gradients may be changed too."""
        weights = []
        gradients = []
        states = []
        for name, weight in self.parameters.items():
            gradient = weight.grad
            if gradient is None:
                continue
            if name in self._proximal.anchors:
                self._proximal.add_to(gradient, weight, self._proximal.anchors[name], in_place=True)
            if name not in self._states:
                self._states[name] = ParameterState.initial(weight, self._settings)
            weights.append(weight)
            gradients.append(gradient)
            states.append(self._states[name])

        if self._settings.clip_norm is not None:
            for part in self._parts:
                nn.utils.clip_grad_norm_(part, self._settings.clip_norm)
        if weights:
            _update(self._settings, weights, gradients, states)


class FusedSgd(NamedTuple):
    """A step of plain SGD as three factors: w ← w − lr·gradient − decay·w + pull·(anchor − w)."""

    lr: float
    decay: float
    pull: float

    @classmethod
    def of(cls, settings: OptimiserSettings, mu: float) -> "FusedSgd":
        """Return the factors for an optimiser that is `plain`, and a proximal term of `mu`."""
        return cls(settings.lr, settings.lr * settings.weight_decay, settings.lr * mu)

    @property
    def keep(self) -> float:
        """The whole factor on the weight itself."""
        return 1 - self.decay - self.pull


class FusedWeight(Protocol):
    """A stack's matrix that takes its step from the gradients at its layer's outputs."""

    weight: Tensor

    def descend(self, output_gradients: list[Tensor | None], lr: float, keep: float) -> bool:
        """Apply W ← keep·W − lr·gradient, and say whether any gradient reached the matrix."""


class StackedOptimiser:
    """A fresh optimiser for a stack of clients, whose tensors are [clients, ...].

    The update rules work element by element, and all clients of a stack start together. So one
    update of a stacked tensor is the update of each of its clients.
    """

    def __init__(
        self, settings: OptimiserSettings, proximal: ProximalTerm = NO_PROXIMAL_TERM
    ) -> None:
        self._settings = settings
        self._proximal = proximal
        self._states: dict[str, ParameterState] = {}
        self._width = 0
        self._free_step = FusedSgd.of(settings, 0.0)
        self._anchored_step = FusedSgd.of(settings, proximal.mu)

    def step(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        """Update in place each of `weights` that has a gradient. The gradients stay as they are.

        The stack may have narrowed since the last step, as its last clients finished.
        """
        if not gradients:
            return
        gradients = dict(gradients)
        for name, anchor in self._proximal.anchors.items():
            if name in gradients:
                weight = weights[name]
                gradients[name] = self._proximal.add_to(
                    gradients[name], weight, anchor[: len(weight)], in_place=False
                )
        if self._settings.clip_norm is not None:
            gradients = _clip_each_client(gradients, self._settings.clip_norm)
        moved = {name: weights[name] for name in gradients}
        states = self._states_of(moved)
        _update(self._settings, list(moved.values()), list(gradients.values()), states)

    def step_fused(
        self, name: str, matrix: FusedWeight, output_gradients: list[Tensor | None], width: int
    ) -> None:
        """Update the first `width` clients' matrix by plain SGD, without forming its gradient."""
        anchor = self._proximal.anchors.get(name)
        step = self._free_step if anchor is None else self._anchored_step
        has_moved = matrix.descend(output_gradients, step.lr, step.keep)
        if has_moved and anchor is not None and step.pull:
            matrix.weight[:width].add_(anchor[:width], alpha=step.pull)

    def _states_of(self, weights: Mapping[str, Tensor]) -> list[ParameterState]:
        """Return each weight's state, for as many clients as the weights have."""
        width = next(iter(weights.values())).shape[0]
        if width != self._width:
            self._width = width
            for state in self._states.values():
                state.narrow(width)
        for name in weights.keys() - self._states.keys():
            self._states[name] = ParameterState.initial(weights[name], self._settings)
            if self._settings.momentum:
                # Left to torch, the buffer would lie in memory as the gradient does.
                self._states[name].velocity = torch.zeros_like(weights[name])
        return [self._states[name] for name in weights]


def _clip_each_client(gradients: Mapping[str, Tensor], max_norm: float) -> dict[str, Tensor]:
    """Clip stacked gradients as `clip_grad_norm_` does, for each client and each part."""
    squared_norms: dict[int, Any] = defaultdict(int)
    for name, gradient in gradients.items():
        squared_norms[part_of(name)] += gradient.square().reshape(len(gradient), -1).sum(1)
    factors = {
        part: (max_norm / (squared_norm**0.5 + 1e-6)).clamp(max=1)
        for part, squared_norm in squared_norms.items()
    }
    clipped = {}
    for name, gradient in gradients.items():
        other_axes = [1] * (gradient.dim() - 1)
        clipped[name] = gradient * factors[part_of(name)].view(-1, *other_axes)
    return clipped
