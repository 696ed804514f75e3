"""FedAvg with local fine-tuning, which plays no part in the rounds."""

from dataclasses import dataclass

from fedkin import Client, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class FedAvgFineTuned(FedAvg):
    """FedAvg, with a copy that each client fine-tunes before it is scored."""

    paper = "Wang et al., 2019: Federated Evaluation of On-device Personalization"
    family = "private"
    after_training = ("ft_epochs",)

    ft_epochs: int = option(1, "Epochs of fine-tuning.", least=0, tune=(1, 3, 5))

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        tuned = await client.train(shared, epochs=self.ft_epochs, stream="tune")
        return Predictor(tuned.weights)
