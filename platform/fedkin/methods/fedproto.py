"""FedProto, whose server averages the clients' prototypes: the mean features of each class."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Predictor, Scores, option
from fedkin.methods import _prototypes
from fedkin.methods._prototypes import Means, Table
from fedkin.methods.local import PRIVATE_MODEL, private_model


@dataclass(frozen=True)
class FedProto:
    """Clients exchange only each class's mean features, and predict the class of the nearest."""

    paper = "Tan et al., 2022: FedProto: Federated Prototype Learning across Heterogeneous Clients"
    family = "architectures"
    mixed_models = True
    reads_features = True
    tasks = ("classification",)

    lam: float = option(
        1.0, "λ: the pull of features to their class's prototype.", least=0, tune=(0.1, 1.0, 10.0)
    )

    def start(self, fed: Federation) -> Any:
        return _prototypes.empty(fed.classes)

    def round(self, fed: Federation, table: Any) -> Any:
        replies = fed.call(self.update, fed.sample(), table)
        return _prototypes.averaged(table, replies.values())

    async def update(self, client: Client, table: Table) -> Means:
        """Train the private model, and return its prototypes."""
        result = await client.train(private_model(client), loss=self.loss, context=table)
        client.state[PRIVATE_MODEL] = result.weights
        return await _prototypes.measure(client, private_model(client))

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and λ times the features' distance from their prototype."""
        return _prototypes.loss_with_pull(batch, ops, self.lam)

    def evaluate(self, fed: Federation, table: Any) -> Scores:
        return fed.score(self.personal, table)

    async def personal(self, client: Client, table: Table) -> Predictor:
        """Predict by the prototypes, or by the model's head until there are any."""
        _, known = table
        return Predictor(private_model(client), context=table if known.any() else None)

    def readout(self, z: Tensor, ops: Ops) -> Tensor:
        """Return −‖z − P_c‖² as the logit of each class c that has a prototype."""
        prototypes, known = ops.context
        squared_distances = (z[:, None] - prototypes).square().sum(2)
        return -squared_distances.masked_fill(~known, 1e9)
