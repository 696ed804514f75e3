"""kNN-Per, whose predictor, and so its export, holds the features and labels of a client's rows."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from fedkin import Client, Ops, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class KNNPer(FedAvg):
    """FedAvg, blended with a vote of the client's training rows that are nearest in features."""

    paper = "Marfoq et al., 2022: Personalized Federated Learning through Local Memorization"
    family = "private"
    reads_features = True
    tasks = ("classification",)
    after_training = ("k", "lam")

    k: int = option(5, "The neighbours that vote.", least=1)
    lam: float = option(0.5, "λ: the vote's share.", least=0, most=1, tune=(0.1, 0.5, 0.9))

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        features = await client.features(shared)
        return Predictor(shared, context=(features, client.rows.labels))

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        """Return log(λ · the neighbours' vote + (1 − λ) · the head's probabilities)."""
        stored, labels = ops.context
        logits = ops.head(z)
        # This is −‖z − z_j‖² / width, but for a constant that the softmax ignores.
        closeness = (2 * z @ stored.T - stored.square().sum(1)) / z.shape[1]
        nearest = closeness.topk(min(self.k, len(stored)))
        shares = nearest.values.softmax(1)[..., None]
        vote = (shares * F.one_hot(labels[nearest.indices], logits.shape[1])).sum(1)
        probabilities = self.lam * vote + (1 - self.lam) * logits.softmax(1)
        return probabilities.clamp_min(1e-30).log()
