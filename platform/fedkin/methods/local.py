"""Training alone, and the private model that many other methods also keep on each client."""

import math
from dataclasses import dataclass

from fedkin import Client, Federation, Predictor, Scores, Weights, option

STATISTICS_STEPS = 60
"""BatchNorm's running statistics are measured over at least this many batches."""
ROUNDING = 1e-9

PRIVATE_MODEL = "own"
"""The key of a client's private model in `client.state`. Checkpoints hold it."""


def private_model(client: Client) -> Weights:
    """Return the client's private model, which is θ_0 until it has trained."""
    return client.state.get(PRIVATE_MODEL, client.initial)


async def with_local_statistics(client: Client, model: Weights) -> Weights:
    """Return the model with BatchNorm's statistics measured on the client's rows.

    A model that never trained as it is, such as a blend of two, has no statistics that fit it.
    """
    epochs = 0
    if model.typed("BatchNorm"):
        epochs = math.ceil(STATISTICS_STEPS * client.epochs / client.steps)
    result = await client.train(model, epochs=epochs, lr=0.0, optimizer="sgd", stream="settle")
    return result.weights


@dataclass(frozen=True, kw_only=True)
class Local:
    """Each client trains alone."""

    family = "reference"
    role = "alone"
    mixed_models = True

    passes: float | None = option(
        None,
        "Epochs in a round, on average: 1.25 adds one in every fourth round. null is"
        " `train.epochs`.",
        above=0,
    )

    def start(self, fed: Federation) -> None:
        return None

    def round(self, fed: Federation, state: None) -> None:
        fed.call(self.update, fed.sample())

    async def update(self, client: Client) -> None:
        """Train the client's private model further."""
        result = await client.train(private_model(client), epochs=self.epochs_in(client.round))
        client.state[PRIVATE_MODEL] = result.weights

    def epochs_in(self, round: int) -> int | None:
        """Return the whole epochs of a round, so that the rounds so far have had their `passes`.

        The result is None where `train.epochs` decides.
        """
        if self.passes is None:
            return None
        due_before = math.ceil(self.passes * (round - 1) - ROUNDING)
        due_after = math.ceil(self.passes * round - ROUNDING)
        return due_after - due_before

    def evaluate(self, fed: Federation, state: None) -> Scores:
        """Score each client's private model."""
        return fed.score(self.personal)

    async def personal(self, client: Client) -> Predictor:
        return Predictor(private_model(client))
