"""Federated distillation, in which the teacher for a row is the mean logits of its class."""

from dataclasses import dataclass

from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Scores, option
from fedkin.methods import _prototypes
from fedkin.methods._prototypes import Means, Table
from fedkin.methods.local import PRIVATE_MODEL, Local, private_model


@dataclass(frozen=True)
class FD:
    """Clients exchange only each class's mean logits, and distil them."""

    paper = (
        "Jeong et al., 2018: Communication-Efficient On-Device Machine Learning: Federated"
        " Distillation and Augmentation under Non-IID Private Data"
    )
    family = "architectures"
    mixed_models = True
    tasks = ("classification",)

    lam: float = option(1.0, "λ: the weight of the distillation.", least=0, tune=(0.1, 1.0, 10.0))

    def start(self, fed: Federation) -> Table:
        return _prototypes.empty(fed.classes)

    def round(self, fed: Federation, table: Table) -> Table:
        replies = fed.call(self.update, fed.sample(), table)
        return _prototypes.averaged(table, replies.values())

    async def update(self, client: Client, table: Table) -> Means:
        """Train the private model, and return its mean logits for each class."""
        result = await client.train(private_model(client), loss=self.loss, context=table)
        client.state[PRIVATE_MODEL] = result.weights
        logits = await client.predict(private_model(client))
        return _prototypes.class_means(logits, client.rows.labels)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        """Return the task's loss, and λ times the cross-entropy with the class's mean logits."""
        mean_logits, known = ops.context
        logits = ops.forward(batch.x)
        distillation = -(mean_logits[batch.y].softmax(1) * logits.log_softmax(1)).sum(1)
        return ops.criterion(logits, batch.y), self.lam * known[batch.y] * distillation

    def evaluate(self, fed: Federation, table: Table) -> Scores:
        return Local().evaluate(fed, None)
