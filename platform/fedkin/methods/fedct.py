from dataclasses import dataclass
from functools import partial

from torch import Tensor

from fedkin import Client, Federation
from fedkin.methods import _pool
from fedkin.methods.local import own


def majority(votes: list[Tensor], classes: int) -> Tensor:
    """Ties go to the lowest class."""
    return _pool.encode(_pool.mean_of(votes, classes), "hard")


@dataclass(frozen=True)
class FedCT(_pool.PoolMethod):
    """Clients vote on the pool's labels, and train on the result beside their own rows."""

    paper = "Abourayya et al., 2025: Little Is Enough: Boosting Privacy by Sharing Only Hard Labels"
    min_pool = 0

    def round(self, fed: Federation, latest: dict[int, Tensor]) -> dict[int, Tensor]:
        latest = latest | fed.call(partial(self.predictions, encoding="hard"), fed.sample())
        fed.call(self.update, fed.sample(), majority(list(latest.values()), fed.classes))
        return latest

    async def update(self, client: Client, voted: Tensor) -> None:
        rows = client.rows + client.public.labelled(voted.long())
        client.state["own"] = (await client.train(own(client), rows=rows)).weights
