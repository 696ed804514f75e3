from dataclasses import dataclass

from torch import Tensor

from fedkin import Batch, Client, Federation, Ops, Scores, option
from fedkin.methods import _prototypes
from fedkin.methods._prototypes import Means, Table
from fedkin.methods.local import Local, own


@dataclass(frozen=True)
class FD:
    """Clients exchange only each class's mean logits, and distil them."""

    paper = (
        "Jeong et al., 2018: Communication-Efficient On-Device Machine Learning: Federated Distillation and"
        " Augmentation under Non-IID Private Data"
    )
    family, mixed_models, tasks = "architectures", True, ("classification",)

    lam: float = option(1.0, "λ: the weight of the distillation.", least=0, tune=(0.1, 1.0, 10.0))

    def start(self, fed: Federation) -> Table:
        return _prototypes.empty(fed.classes)

    def round(self, fed: Federation, table: Table) -> Table:
        return _prototypes.averaged(table, fed.call(self.update, fed.sample(), table).values())

    async def update(self, client: Client, table: Table) -> Means:
        client.state["own"] = (
            await client.train(own(client), loss=self.loss, context=table)
        ).weights
        return _prototypes.class_means(await client.predict(own(client)), client.rows.labels)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        logits, (taught, known) = ops.forward(batch.x), ops.context
        surprise = -(taught[batch.y].softmax(1) * logits.log_softmax(1)).sum(1)
        return ops.criterion(logits, batch.y), self.lam * known[batch.y] * surprise

    def evaluate(self, fed: Federation, table: Table) -> Scores:
        return Local().evaluate(fed, None)
