from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, option
from fedkin.methods import _prototypes
from fedkin.methods._prototypes import Means, Table
from fedkin.methods.local import own


@dataclass(frozen=True)
class FedProto:
    """Clients exchange only each class's mean features, and predict the class whose mean is nearest."""

    paper = "Tan et al., 2022: FedProto: Federated Prototype Learning across Heterogeneous Clients"
    family, mixed_models, reads_features, tasks = "architectures", True, True, ("classification",)

    lam: float = option(
        1.0, "λ: the pull of features to their class's prototype.", least=0, tune=(0.1, 1.0, 10.0)
    )

    def start(self, fed: Federation) -> Any:
        return _prototypes.empty(fed.classes)

    def round(self, fed: Federation, table: Any) -> Any:
        return _prototypes.averaged(table, fed.call(self.update, fed.sample(), table).values())

    async def update(self, client: Client, table: Table) -> Means:
        client.state["own"] = (
            await client.train(own(client), loss=self.loss, context=table)
        ).weights
        return await _prototypes.of(client, own(client))

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        return _prototypes.pulled(batch, ops, self.lam)

    def evaluate(self, fed: Federation, table: Any) -> Scores:
        return fed.score(self.personal, table)

    async def personal(self, client: Client, table: Table) -> Predictor:
        return Predictor(own(client), context=table if table[1].any() else None)

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        prototypes, known = ops.context
        return -(z[:, None] - prototypes).square().sum(2).masked_fill(~known, 1e9)
