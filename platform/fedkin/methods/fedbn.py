from dataclasses import dataclass

from fedkin import Federation, Weights
from fedkin.methods import _split


@dataclass(frozen=True)
class FedBN(_split.Partly):
    """A shared model in which each client keeps its own BatchNorm."""

    paper = "Li et al., 2021: FedBN: Federated Learning on Non-IID Features via Local Batch Normalization"

    def start(self, fed: Federation) -> Weights:
        if not (private := fed.initial_weights().typed("BatchNorm")):
            fed.note(f"The model {fed.models[0]} has no BatchNorm, so fedbn is fedavg.")
        return fed.initial_weights().without(private)
