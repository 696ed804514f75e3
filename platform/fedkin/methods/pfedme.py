from dataclasses import dataclass
from typing import Literal

from fedkin import Batch, Client, Federation, Ops, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class PFedMe(FedAvg):
    """Personal models that solve a proximal problem around a local copy of the shared one."""

    paper = "Dinh, Tran and Nguyen, 2020: Personalized Federated Learning with Moreau Envelopes"
    family = "private"

    lam: float = option(
        15.0, "λ: how tightly the personal model is tied to the local one.", least=0, tune=(1.0, 5.0, 15.0)
    )
    inner_steps: int = option(5, "K: steps on the personal model for each batch.", least=1)
    personal_lr: float = option(0.01, "η_p: their learning rate.", above=0)
    beta: float = option(1.0, "β: the server's step towards the clients' mean.", above=0)
    scored: Literal["personal", "local", "shared"] = option(
        "personal", "The paper's personal model, the client's local copy, or the shared model, which PFLlib scores."
    )

    def round(self, fed: Federation, shared: Weights) -> Weights:
        average = fed.call(self.update, fed.sample(), shared).mean()
        return average + (1 - self.beta) * (shared - average)

    async def update(self, client: Client, shared: Weights) -> None:
        local, personal = (await client.train((shared, shared), step=self.step)).carry
        client.state["own"] = local if self.scored == "local" else personal
        client.send(local)

    def step(self, carry: tuple[Weights, Weights], batch: Batch, ops: Ops) -> tuple[Weights, Weights]:
        local, personal = carry
        for _ in range(self.inner_steps):
            personal = personal - self.personal_lr * (ops.grad(personal, batch) + self.lam * (personal - local))
        return local - ops.lr * self.lam * (local - personal), personal

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(shared if self.scored == "shared" else client.state.get("own", shared))
