from dataclasses import dataclass

from fedkin import Client, Federation, Predictor, Scores, Weights


def own(client: Client) -> Weights:
    """The client's private model, which is θ_0 until it has trained."""
    return client.state.get("own", client.initial)


@dataclass(frozen=True)
class Local:
    """Each client trains alone."""

    family = "reference"
    mixed_models = True

    def start(self, fed: Federation) -> None:
        return None

    def round(self, fed: Federation, state: None) -> None:
        fed.call(self.update, fed.sample())

    async def update(self, client: Client) -> None:
        client.state["own"] = (await client.train(own(client))).weights

    def evaluate(self, fed: Federation, state: None) -> Scores:
        return fed.score(self.personal)

    async def personal(self, client: Client) -> Predictor:
        return Predictor(own(client))
