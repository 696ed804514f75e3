from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from fedkin import Client, Ops, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class KNNPer(FedAvg):
    """FedAvg, blended with a vote of the client's own training rows that are nearest in its features."""

    paper = "Marfoq et al., 2022: Personalized Federated Learning through Local Memorization"
    family, reads_features, tasks = "private", True, ("classification",)
    after_training = ("k", "lam")

    k: int = option(5, "The neighbours that vote.", least=1)
    lam: float = option(0.5, "λ: the vote's share.", least=0, most=1, tune=(0.1, 0.5, 0.9))

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(shared, context=(await client.features(shared), client.rows.labels))

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        (known, labels), logits = ops.context, ops.head(z)
        closeness = (2 * z @ known.T - known.square().sum(1)) / z.shape[
            1
        ]  # −‖z − z_j‖²/d, but for a constant
        nearest = closeness.topk(min(self.k, len(known)))
        vote = (
            nearest.values.softmax(1)[..., None]
            * F.one_hot(labels[nearest.indices], logits.shape[1])
        ).sum(1)
        return (self.lam * vote + (1 - self.lam) * logits.softmax(1)).clamp_min(1e-30).log()
