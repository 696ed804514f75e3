"""IFCA, in which every client gets all K models and chooses its cluster anew in each round."""

from dataclasses import dataclass

from fedkin import Client, Federation, Predictor, Scores, Weights, option
from fedkin.methods import _clusters


@dataclass(frozen=True)
class IFCA:
    """Several models, of which each client trains the one that fits its rows best."""

    paper = "Ghosh et al., 2020: An Efficient Framework for Clustered Federated Learning"
    family = "clusters"

    clusters: int = option(3, "K: the number of models.", least=1, tune=(2, 3, 5))

    def start(self, fed: Federation) -> list[Weights]:
        return [fed.initial_weights(draw=k) for k in range(self.clusters)]

    def round(self, fed: Federation, models: list[Weights]) -> list[Weights]:
        replies = fed.call(self.update, fed.sample(), models)
        return _clusters.renewed(models, replies.means)

    async def update(self, client: Client, models: list[Weights]) -> int:
        """Train and send the model with the lowest loss, and return which that is."""
        best = await _clusters.lowest_loss(client, models)
        await _clusters.update(client, best, models[best])
        return best

    def evaluate(self, fed: Federation, models: list[Weights]) -> Scores:
        return fed.score(self.personal, models)

    async def personal(self, client: Client, models: list[Weights]) -> Predictor:
        best = await _clusters.lowest_loss(client, models)
        return Predictor(models[best], cluster=best)
