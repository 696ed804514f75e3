from dataclasses import dataclass

from fedkin import Client, Federation, Predictor, Scores, Weights


async def trained(client: Client, start: Weights) -> Weights:
    """For a server that needs each upload by itself."""
    return (await client.train(start)).weights


def as_given(client: Client, model: Weights) -> Predictor:
    return Predictor(model)


@dataclass(frozen=True)
class FedAvg:
    """One shared model: the mean of the clients' trained copies."""

    paper = "McMahan et al., 2017: Communication-Efficient Learning of Deep Networks from Decentralized Data"
    family = "shared"

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights()

    def round(self, fed: Federation, shared: Weights) -> Weights:
        return fed.call(self.update, fed.sample(), shared).mean()

    async def update(self, client: Client, shared: Weights) -> None:
        client.send((await client.train(shared)).weights)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(self.personal, shared, shared_model=shared)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(shared)
