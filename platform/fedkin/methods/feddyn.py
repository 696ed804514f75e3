from dataclasses import dataclass

from fedkin import Client, Federation, Scores, Weights, option
from fedkin.methods.fedavg import FedAvg

State = tuple[Weights, Weights]


@dataclass(frozen=True)
class FedDyn:
    """One shared model, with a moving regulariser that aligns each client's minimum with the federation's."""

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
        h = h - (replies.mean() - shared) * (self.alpha * len(replies) / len(fed.clients))
        return replies.mean() - h / self.alpha, h

    async def update(self, client: Client, shared: Weights) -> None:
        g = client.state.get("slope") or shared.parameters() * 0
        trained = (
            await client.train(shared, mu=self.alpha, anchor=shared + g / self.alpha)
        ).weights
        client.state["slope"] = g - (trained - shared) * self.alpha
        client.send(trained, weight=1)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        return FedAvg().evaluate(fed, state[0])
