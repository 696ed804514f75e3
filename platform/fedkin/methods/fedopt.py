from dataclasses import dataclass
from typing import Literal

import torch

from fedkin import Federation, Scores, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class State:
    shared: Weights
    m: Weights
    v: Weights


@dataclass(frozen=True)
class FedOpt:
    """FedAvg's clients, with an optimiser on the server that takes their mean update as a gradient."""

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
        return self.step(state, FedAvg().round(fed, state.shared))

    def step(self, state: State, average: Weights) -> State:
        theta, v = state.shared.parameters(), state.v
        delta = average.parameters() - theta
        beta1 = (
            self.beta1 if self.beta1 is not None else 0.0 if self.optimizer == "adagrad" else 0.9
        )
        if self.optimizer == "momentum":
            m = beta1 * state.m + delta
            return State(average | (theta + (self.server_lr or 1.0) * m), m, v)
        m, square = beta1 * state.m + (1 - beta1) * delta, delta * delta
        if self.optimizer == "adam":
            v = self.beta2 * v + (1 - self.beta2) * square
        elif self.optimizer == "yogi":
            v = v - (1 - self.beta2) * square * (v - square).map(torch.sign)
        else:
            v = v + square
        return State(
            average | (theta + (self.server_lr or 0.01) * m / (v.map(torch.sqrt) + self.tau)), m, v
        )

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return FedAvg().evaluate(fed, state.shared)
