from dataclasses import dataclass
from typing import Literal

from fedkin import Client, Federation, Scores, Weights, mix, option
from fedkin.methods.fedavg import FedAvg

GATED: list[dict[str, list[object]]] = [{"gate": [True]}, {"gate": [None], "mode": ["trend"]}]


@dataclass(frozen=True)
class State:
    history: list[Weights]
    """θ_{r−1}, θ_{r−2}, …: newest first."""
    reference: Weights | None = None
    loss: float | None = None


@dataclass(frozen=True)
class FedRef:
    """FedAvg's clients, with a server that holds the mean near a reference made of its recent models."""

    paper = (
        "Yoon, Choi and De Neve, 2026: FedRef: Communication-Efficient Bayesian Fine Tuning with Reference Model,"
        " https://arxiv.org/abs/2506.23210"
    )
    family = "shared"

    mode: Literal["anchor", "trend"] = option("anchor", "`anchor` is the MAP step; `trend` follows the authors' code.")
    window: int = option(3, "ρ: how many past models make the reference.", least=1, tune=(1, 3, 5))
    lambda_prev: float = option(
        0.1, "λ_g: the pull towards the previous model, in `anchor`.", least=0, when={"mode": ["anchor"]}
    )
    lambda_ref: float = option(
        0.1, "λ_r: the pull towards the reference, in `anchor`.", least=0, when={"mode": ["anchor"]}
    )
    kappa: float = option(0.2, "κ: the size of the correction, in `trend`.", least=0, when={"mode": ["trend"]})
    gate: bool | None = option(None, "Correct only when the loss rose; null is off for `anchor`, on for `trend`.")
    delta: float = option(0.0, "The rise of the loss beyond which the gate opens.", when=GATED)

    def start(self, fed: Federation) -> State:
        return State([fed.initial_weights()])

    def round(self, fed: Federation, state: State) -> State:
        previous = state.history[0]
        replies = fed.call(self.update, fed.sample(), previous)
        average, loss = replies.mean(), replies.average()
        reference = self.reference(state.history)
        theta, opened = average, False
        if fed.round > self.window and state.reference is not None and state.loss is not None:
            gated = self.mode == "trend" if self.gate is None else self.gate
            if opened := not gated or loss - state.loss > self.delta:
                theta = self.correct(average, previous, reference, state.reference)
        moved = (theta - previous).norm()
        fed.log(
            gate_opened=opened,
            correction=(theta - average).norm(),
            server_drift=moved,
            cost_loss=loss,
            cost_previous=self.lambda_prev * moved**2,
            cost_reference=self.lambda_ref * (theta - reference).norm() ** 2,
        )
        return State([theta, *state.history][: self.window], reference, loss)

    @staticmethod
    def reference(history: list[Weights]) -> Weights:
        """R_r, in which the newest model weighs most."""
        return mix(history, range(len(history), 0, -1))

    def correct(self, average: Weights, previous: Weights, reference: Weights, earlier_reference: Weights) -> Weights:
        if self.mode == "trend":
            return average - self.kappa * ((average - previous) - (reference - earlier_reference))
        pulled = average + self.lambda_prev * previous + self.lambda_ref * reference
        return pulled / (1 + self.lambda_prev + self.lambda_ref)

    async def update(self, client: Client, shared: Weights) -> float:
        trained = await client.train(shared)
        client.send(trained.weights)
        return trained.loss

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return FedAvg().evaluate(fed, state.history[0])
