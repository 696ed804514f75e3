"""FedDyn, in which client i minimises loss(w) − ⟨g_i, w⟩ + (α/2)‖w − θ‖².

g_i estimates the gradient at the client's last solution, and the server's h is the mean of the g_i.
"""

from dataclasses import dataclass

from fedkin import Client, Federation, Scores, Weights, option
from fedkin.methods.fedavg import FedAvg

State = tuple[Weights, Weights]
"""The shared model θ, and h."""


@dataclass(frozen=True)
class FedDyn:
    """One shared model, with a moving regulariser that aligns the clients' minima with its own."""

    paper = "Acar et al., 2021: Federated Learning Based on Dynamic Regularization"
    family = "shared"

    alpha: float = option(
        0.01, "α: the strength of the regulariser.", above=0, tune=(0.001, 0.01, 0.1)
    )

    def start(self, fed: Federation) -> State:
        return fed.initial_weights(), fed.initial_weights().parameters() * 0

    def round(self, fed: Federation, state: State) -> State:
        shared, h = state
        replies = fed.call(self.update, fed.sample(), shared)
        average = replies.mean()
        h = h - (average - shared) * (self.alpha * len(replies) / len(fed.clients))
        return average - h / self.alpha, h

    async def update(self, client: Client, shared: Weights) -> None:
        g = client.state.get("slope") or shared.parameters() * 0
        # The linear term only moves the centre of the proximal one, from θ to θ + g / α.
        result = await client.train(shared, mu=self.alpha, anchor=shared + g / self.alpha)
        client.state["slope"] = g - (result.weights - shared) * self.alpha
        client.send(result.weights, weight=1)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        shared, _ = state
        return FedAvg().evaluate(fed, shared)
