from dataclasses import dataclass
from typing import Literal

from fedkin import Client, Federation, Scores, Weights, mix, option
from fedkin.methods.fedavg import FedAvg

USUAL_PULL = 0.1
KAPPA_WITH_ALL = 0.2
KAPPA_WITH_FEW = 0.7
ANCHORED: dict[str, list[object]] = {"mode": ["anchor", None]}
TRENDING: list[dict[str, list[object]]] = [
    {"mode": ["trend"]},
    {"mode": [None], "lambda_prev": [None], "lambda_ref": [None]},
]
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

    mode: Literal["anchor", "trend"] | None = option(
        None,
        "`trend` follows the authors' code, and `anchor` is the MAP step. null is `trend` unless a λ is set.",
    )
    window: int = option(3, "ρ: how many past models make the reference.", least=1, tune=(1, 3, 5))
    lambda_prev: float | None = option(
        None,
        "λ_g: the pull towards the previous model, in `anchor`; null is 0.1.",
        least=0,
        when=ANCHORED,
    )
    lambda_ref: float | None = option(
        None,
        "λ_r: the pull towards the reference, in `anchor`; null is 0.1.",
        least=0,
        when=ANCHORED,
    )
    kappa: float | None = option(
        None,
        "κ: the size of the correction, in `trend`; null goes from 0.2 with all clients to 0.7 with very few.",
        least=0,
        tune=(None, 0.4, 0.8),
        when=TRENDING,
    )
    gate: bool | None = option(
        None, "Correct only when the loss rose; null is on only for `trend` with a `delta`."
    )
    delta: float | None = option(
        None, "The rise of the loss beyond which the gate opens; null is 0.", when=GATED
    )

    @property
    def anchors(self) -> bool:
        """Whether the mode is `anchor`."""
        if self.mode is None:
            return self.lambda_prev is not None or self.lambda_ref is not None
        return self.mode == "anchor"

    @property
    def pulls(self) -> tuple[float, float]:
        """λ_g and λ_r."""
        to_previous = USUAL_PULL if self.lambda_prev is None else self.lambda_prev
        to_reference = USUAL_PULL if self.lambda_ref is None else self.lambda_ref
        return to_previous, to_reference

    def kappa_for(self, absent: float) -> float:
        """Return κ for a round from which this share of the clients is absent. A smaller cohort's mean is noisier."""
        if self.kappa is not None:
            return self.kappa
        return KAPPA_WITH_ALL + (KAPPA_WITH_FEW - KAPPA_WITH_ALL) * absent

    def gate_opens(self, rise: float) -> bool:
        """Say whether the mean is corrected after the clients' loss has risen by so much."""
        gated = self.gate
        if gated is None:
            gated = not self.anchors and self.delta is not None
        return not gated or rise > (self.delta or 0.0)

    def start(self, fed: Federation) -> State:
        return State([fed.initial_weights()])

    def round(self, fed: Federation, state: State) -> State:
        previous = state.history[0]
        replies = fed.call(self.update, fed.sample(), previous)
        average = replies.mean()
        loss = replies.average()
        reference = self.reference(state.history)
        theta = average
        opened = False
        if fed.round > self.window and state.reference is not None and state.loss is not None:
            opened = self.gate_opens(loss - state.loss)
            if opened:
                absent = 1 - len(fed.sample()) / len(fed.clients)
                theta = self.correct(average, previous, reference, state.reference, absent)
        moved = (theta - previous).norm()
        to_previous, to_reference = self.pulls
        fed.log(
            gate_opened=opened,
            correction=(theta - average).norm(),
            server_drift=moved,
            cost_loss=loss,
            cost_previous=to_previous * moved**2,
            cost_reference=to_reference * (theta - reference).norm() ** 2,
        )
        return State([theta, *state.history][: self.window], reference, loss)

    @staticmethod
    def reference(history: list[Weights]) -> Weights:
        """R_r, in which the newest model weighs most."""
        return mix(history, range(len(history), 0, -1))

    def correct(
        self,
        average: Weights,
        previous: Weights,
        reference: Weights,
        earlier_reference: Weights,
        absent: float = 0.0,
    ) -> Weights:
        if not self.anchors:
            return average - self.kappa_for(absent) * (
                (average - previous) - (reference - earlier_reference)
            )
        to_previous, to_reference = self.pulls
        pulled = average + to_previous * previous + to_reference * reference
        return pulled / (1 + to_previous + to_reference)

    async def update(self, client: Client, shared: Weights) -> float:
        trained = await client.train(shared)
        client.send(trained.weights)
        return trained.loss

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return FedAvg().evaluate(fed, state.history[0])
