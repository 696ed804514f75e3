"""FedBN, which averages everything but the BatchNorm layers."""

from dataclasses import dataclass

from fedkin import Federation, Weights
from fedkin.methods import _split


@dataclass(frozen=True)
class FedBN(_split.Partly):
    """A shared model in which each client keeps its own BatchNorm."""

    paper = (
        "Li et al., 2021: FedBN: Federated Learning on Non-IID Features via Local Batch"
        " Normalization"
    )

    def start(self, fed: Federation) -> Weights:
        initial = fed.initial_weights()
        private = initial.typed("BatchNorm")
        if not private:
            fed.note(f"The model {fed.models[0]} has no BatchNorm, so fedbn is fedavg.")
        return initial.without(private)
