"""FedRef, whose server corrects the clients' mean A by a reference R_r of its last ρ models.

The published update is ambiguous, so there are two modes:

    trend    θ_r = A − κ ((A − θ_{r−1}) − (R_r − R_{r−1}))
    anchor   θ_r = (A + λ_g θ_{r−1} + λ_r R_r) / (1 + λ_g + λ_r)

`trend` follows the authors' code, with the departures that docs/methods.md lists. `anchor` is ours:
it minimises the paper's cost, with ‖θ − A‖² in place of the loss, which has no gradient on the
server. The first ρ rounds are plain FedAvg.
"""

from dataclasses import dataclass
from typing import Literal

from fedkin import Client, Federation, Scores, Weights, mix, option
from fedkin.methods.fedavg import FedAvg

USUAL_PULL = 0.1
"""The default of λ_g and λ_r."""
KAPPA_WITH_ALL = 0.2
KAPPA_WITH_FEW = 0.7

# The values of the other options under which an option has an effect.
ANCHORED: dict[str, list[object]] = {"mode": ["anchor", None]}
TRENDING: list[dict[str, list[object]]] = [
    {"mode": ["trend"]},
    {"mode": [None], "lambda_prev": [None], "lambda_ref": [None]},
]
GATED: list[dict[str, list[object]]] = [{"gate": [True]}, {"gate": [None], "mode": ["trend"]}]


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    history: list[Weights]
    """The last ρ shared models, newest first: θ_{r−1}, θ_{r−2} and so on."""
    reference: Weights | None = None
    """The previous round's reference, R_{r−1}."""
    loss: float | None = None
    """The clients' mean training loss in the previous round."""


@dataclass(frozen=True)
class FedRef:
    """FedAvg's clients, with a server that holds the mean near a reference of its recent models."""

    paper = (
        "Yoon, Choi and De Neve, 2026: FedRef: Communication-Efficient Bayesian Fine Tuning with"
        " Reference Model, https://arxiv.org/abs/2506.23210"
    )
    family = "shared"

    mode: Literal["anchor", "trend"] | None = option(
        None,
        "`trend` follows the authors' code, and `anchor` is the MAP step. null is `trend` unless a"
        " λ is set.",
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
        "κ: the size of the correction, in `trend`; null goes from 0.2 with all clients to 0.7"
        " with very few.",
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
        """The values of λ_g and λ_r."""
        to_previous = USUAL_PULL if self.lambda_prev is None else self.lambda_prev
        to_reference = USUAL_PULL if self.lambda_ref is None else self.lambda_ref
        return to_previous, to_reference

    def kappa_for(self, absent: float) -> float:
        """Return κ for a round from which this share of the clients is absent.

        The default rises with that share, because a smaller cohort's mean is noisier.
        """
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
        """Take FedAvg's mean, and correct it once the window is full and if the gate opens."""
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

        drift = (theta - previous).norm()
        to_previous, to_reference = self.pulls
        fed.log(
            gate_opened=opened,
            correction=(theta - average).norm(),
            server_drift=drift,
            cost_loss=loss,
            cost_previous=to_previous * drift**2,
            cost_reference=to_reference * (theta - reference).norm() ** 2,
        )
        history = [theta, *state.history][: self.window]
        return State(history, reference, loss)

    @staticmethod
    def reference(history: list[Weights]) -> Weights:
        """Return R_r, the mean of the history with weights ρ, ρ − 1, …, 1 from the newest on."""
        return mix(history, range(len(history), 0, -1))

    def correct(
        self,
        average: Weights,
        previous: Weights,
        reference: Weights,
        earlier_reference: Weights,
        absent: float = 0.0,
    ) -> Weights:
        """Return θ_r, by the mode's formula.

        Args:
            average: The clients' mean A.
            previous: The last shared model, θ_{r−1}.
            reference: This round's reference, R_r.
            earlier_reference: The previous round's, R_{r−1}.
            absent: The share of the clients that took no part in the round.
        """
        if self.anchors:
            to_previous, to_reference = self.pulls
            pulled = average + to_previous * previous + to_reference * reference
            return pulled / (1 + to_previous + to_reference)
        step = average - previous
        trend = reference - earlier_reference
        return average - self.kappa_for(absent) * (step - trend)

    async def update(self, client: Client, shared: Weights) -> float:
        """Do FedAvg's work, and also return the training loss."""
        result = await client.train(shared)
        client.send(result.weights)
        return result.loss

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return FedAvg().evaluate(fed, state.history[0])
