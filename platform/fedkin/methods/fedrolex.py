from dataclasses import dataclass

from fedkin import Weights
from fedkin.methods.heterofl import HeteroFL, sliced


@dataclass(frozen=True)
class FedRolex(HeteroFL):
    """HeteroFL whose parts roll on by one unit in each round, so that all of the model is trained."""

    paper = "Alam et al., 2022: FedRolex: Model-Heterogeneous Federated Learning with Rolling Sub-Model Extraction"

    def part(self, model: Weights, client: int, round: int) -> tuple[Weights, Weights]:
        return sliced(model, self.widths[client % len(self.widths)], round - 1)
