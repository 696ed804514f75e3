"""FedBABU, which trains and averages only the body. The head stays at θ_0's until fine-tuning."""

from dataclasses import dataclass

from fedkin import Client, Federation, Predictor, Scores, Weights, option
from fedkin.methods import _split
from fedkin.methods.fedper import FedPer


@dataclass(frozen=True)
class FedBABU(FedPer):
    """A shared body trained under a fixed random head; each client fine-tunes a copy."""

    paper = (
        "Oh et al., 2022: FedBABU: Towards Enhanced Representation for Federated Image"
        " Classification"
    )
    after_training = ("ft_epochs",)

    ft_epochs: int = option(10, "Epochs of fine-tuning the whole model.", least=0, tune=(3, 10, 20))

    async def update(self, client: Client, body: Weights) -> None:
        head = client.initial.without(body)
        result = await client.train(_split.joined(client, body), frozen=head)
        # The head's parameters never move, so a client keeps only its running statistics.
        _split.send_and_keep(client, result.weights.without(head.parameters()), body)

    def evaluate(self, fed: Federation, body: Weights) -> Scores:
        return fed.score(self.personal, body)

    async def personal(self, client: Client, body: Weights) -> Predictor:
        """Predict with a copy of which both the body and the head are fine-tuned."""
        model = _split.joined(client, body)
        tuned = await client.train(model, epochs=self.ft_epochs, stream="tune")
        return Predictor(tuned.weights)
