"""FedRolex, in which the window of units that a client trains starts at the round's number."""

from dataclasses import dataclass

from fedkin import Weights
from fedkin.methods.heterofl import HeteroFL, sliced


@dataclass(frozen=True)
class FedRolex(HeteroFL):
    """HeteroFL whose parts roll on by one unit in each round, so that all of the model trains."""

    paper = (
        "Alam et al., 2022: FedRolex: Model-Heterogeneous Federated Learning with Rolling"
        " Sub-Model Extraction"
    )

    def part(self, model: Weights, client: int, round: int) -> tuple[Weights, Weights]:
        return sliced(model, self.width_of(client), shift=round - 1)
