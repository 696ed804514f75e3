"""FedAvg, on which most other methods build.

In each round the server sends θ to a sample of the clients. Each trains a copy w_i on its n_i rows,
and the next shared model is θ = Σ_i n_i w_i / Σ_i n_i.
"""

from dataclasses import dataclass

from fedkin import Client, Federation, Predictor, Scores, Weights


async def trained(client: Client, start: Weights) -> Weights:
    """Train from `start` and return the result, for a server that needs each upload by itself."""
    result = await client.train(start)
    return result.weights


def as_given(client: Client, model: Weights) -> Predictor:
    """Predict with the model that the server has chosen for this client, unchanged."""
    return Predictor(model)


@dataclass(frozen=True)
class FedAvg:
    """One shared model: the mean of the clients' trained copies."""

    paper = (
        "McMahan et al., 2017: Communication-Efficient Learning of Deep Networks from"
        " Decentralized Data"
    )
    family = "shared"

    def start(self, fed: Federation) -> Weights:
        """Return the server's state, which is the shared model θ."""
        return fed.initial_weights()

    def round(self, fed: Federation, shared: Weights) -> Weights:
        """Send θ to this round's clients, and return the weighted mean of what they send back."""
        replies = fed.call(self.update, fed.sample(), shared)
        return replies.mean()

    async def update(self, client: Client, shared: Weights) -> None:
        """Train a copy of θ on the client, and send it to the server."""
        result = await client.train(shared)
        client.send(result.weights)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        """Score each client's predictor on its held-out rows, and θ on the common test set."""
        return fed.score(self.personal, shared, shared_model=shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        """Return what the client predicts with, which under FedAvg is θ itself."""
        return Predictor(shared)
