"""FedMD, in which the consensus is the mean of the clients' latest predictions on the pool."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

from fedkin import Client, Federation, option
from fedkin.methods import _pool
from fedkin.methods.local import Local


@dataclass(frozen=True)
class FedMD(_pool.PoolMethod):
    """Clients distil the mean of everyone's predictions on the pool."""

    paper = "Li and Wang, 2019: FedMD: Heterogenous Federated Learning via Model Distillation"
    tasks = ("classification", "regression", "multilabel")

    distill_epochs: int = option(1, "Epochs on the pool in each round.", least=0, tune=(1, 2, 4))
    soft_dtype: Literal["float16", "float32"] = option(
        "float16", "The type of probabilities on the wire."
    )

    def round(self, fed: Federation, latest: dict[int, Tensor]) -> dict[int, Tensor]:
        predict = partial(self.predictions, encoding=self.soft_dtype)
        latest = latest | fed.call(predict, fed.sample())
        consensus = _pool.mean_of(list(latest.values()), fed.classes, fed.task)
        fed.call(self.update, fed.sample(), _pool.encode(consensus, self.soft_dtype))
        return latest

    async def update(self, client: Client, consensus: Tensor) -> None:
        """Distil the consensus, and then train on the client's rows."""
        await _pool.distil(client, consensus, self.distill_epochs)
        await Local().update(client)
