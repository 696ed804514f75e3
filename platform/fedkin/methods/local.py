import math
from dataclasses import dataclass

from fedkin import Client, Federation, Predictor, Scores, Weights, option

SETTLING_STEPS = 60
ROUNDING = 1e-9


async def settled(client: Client, model: Weights) -> Weights:
    """With BatchNorm's statistics measured on the client's rows, for a model that never trained as it is."""
    epochs = (
        math.ceil(SETTLING_STEPS * client.epochs / client.steps) if model.typed("BatchNorm") else 0
    )
    return (
        await client.train(model, epochs=epochs, lr=0.0, optimizer="sgd", stream="settle")
    ).weights


def own(client: Client) -> Weights:
    """The client's private model, which is θ_0 until it has trained."""
    return client.state.get("own", client.initial)


@dataclass(frozen=True, kw_only=True)
class Local:
    """Each client trains alone."""

    family = "reference"
    role = "alone"
    mixed_models = True

    passes: float | None = option(
        None,
        "Epochs in a round, on average: 1.25 adds one in every fourth round. null is `train.epochs`.",
        above=0,
    )

    def start(self, fed: Federation) -> None:
        return None

    def round(self, fed: Federation, state: None) -> None:
        fed.call(self.update, fed.sample())

    async def update(self, client: Client) -> None:
        client.state["own"] = (
            await client.train(own(client), epochs=self.epochs_in(client.round))
        ).weights

    def epochs_in(self, round: int) -> int | None:
        """Return the whole epochs of this round, so that the rounds so far have had at least their `passes`."""
        if self.passes is None:
            return None
        before, after = (math.ceil(self.passes * done - ROUNDING) for done in (round - 1, round))
        return after - before

    def evaluate(self, fed: Federation, state: None) -> Scores:
        return fed.score(self.personal)

    async def personal(self, client: Client) -> Predictor:
        return Predictor(own(client))
