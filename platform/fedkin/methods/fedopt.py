"""FedAdam, FedYogi, FedAdagrad and server momentum, without bias correction."""

from dataclasses import dataclass
from typing import Literal

import torch

from fedkin import Federation, Scores, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    shared: Weights
    m: Weights
    """The first moment of the mean update Δ."""
    v: Weights
    """The second moment of Δ."""


@dataclass(frozen=True)
class FedOpt:
    """FedAvg's clients, with a server optimiser that takes their mean update as a gradient."""

    paper = "Reddi et al., 2021: Adaptive Federated Optimization"
    family = "shared"

    optimizer: Literal["adam", "yogi", "adagrad", "momentum"] = option(
        "adam", "The server's optimiser."
    )
    server_lr: float | None = option(
        None, "η_s; null is 1 for `momentum` and 0.01 otherwise.", above=0, tune=(None, 0.003, 0.03)
    )
    beta1: float | None = option(
        None, "β1; null is 0 for `adagrad` and 0.9 otherwise.", least=0, below=1
    )
    beta2: float = option(
        0.99, "β2 of `adam` and `yogi`.", least=0, below=1, when={"optimizer": ["adam", "yogi"]}
    )
    tau: float = option(
        1e-3, "τ, added to √v.", above=0, when={"optimizer": ["adam", "yogi", "adagrad"]}
    )

    def start(self, fed: Federation) -> State:
        zeros = fed.initial_weights().parameters() * 0
        return State(fed.initial_weights(), zeros, zeros)

    def round(self, fed: Federation, state: State) -> State:
        average = FedAvg().round(fed, state.shared)
        return self.step(state, average)

    def step(self, state: State, average: Weights) -> State:
        """Step along Δ = average − θ. Buffers, such as BatchNorm's, are those of the average."""
        theta = state.shared.parameters()
        delta = average.parameters() - theta
        beta1 = self.beta1
        if beta1 is None:
            beta1 = 0.0 if self.optimizer == "adagrad" else 0.9

        if self.optimizer == "momentum":
            m = beta1 * state.m + delta
            v = state.v
            change = (self.server_lr or 1.0) * m
        else:
            m = beta1 * state.m + (1 - beta1) * delta
            v = self.second_moment(state.v, delta * delta)
            change = (self.server_lr or 0.01) * m / (v.map(torch.sqrt) + self.tau)
        return State(average | (theta + change), m, v)

    def second_moment(self, v: Weights, square: Weights) -> Weights:
        """Return the next v from Δ², by the rule of Adam, Yogi or Adagrad."""
        if self.optimizer == "adam":
            return self.beta2 * v + (1 - self.beta2) * square
        if self.optimizer == "yogi":
            return v - (1 - self.beta2) * square * (v - square).map(torch.sign)
        return v + square

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return FedAvg().evaluate(fed, state.shared)
