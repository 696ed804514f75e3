from dataclasses import dataclass

from fedkin import Client, Federation, Predictor, Scores, Weights, option
from fedkin.methods import _split
from fedkin.methods.fedper import FedPer


@dataclass(frozen=True)
class FedBABU(FedPer):
    """A shared body trained under a fixed random head; each client fine-tunes a copy before it is scored."""

    paper = "Oh et al., 2022: FedBABU: Towards Enhanced Representation for Federated Image Classification"
    after_training = ("ft_epochs",)

    ft_epochs: int = option(10, "Epochs of fine-tuning the whole model.", least=0, tune=(3, 10, 20))

    async def update(self, client: Client, body: Weights) -> None:
        trained = (
            await client.train(_split.joined(client, body), frozen=client.initial.without(body))
        ).weights
        # The head's parameters never move, so all that a client keeps of it is its running statistics.
        _split.divide(client, trained.without(client.initial.without(body).parameters()), body)

    def evaluate(self, fed: Federation, body: Weights) -> Scores:
        return fed.score(self.personal, body)

    async def personal(self, client: Client, body: Weights) -> Predictor:
        tuned = await client.train(
            _split.joined(client, body), epochs=self.ft_epochs, stream="tune"
        )
        return Predictor(tuned.weights)
