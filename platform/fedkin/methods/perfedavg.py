from dataclasses import dataclass
from typing import Literal

from fedkin import Batch, Client, Ops, Predictor, Weights, option
from fedkin.methods.fedavg import FedAvg


@dataclass(frozen=True)
class PerFedAvg(FedAvg):
    """A shared model that is trained to be good after one step on a client's rows."""

    paper = "Fallah, Mokhtari and Ozdaglar, 2020: Personalized Federated Learning: A Meta-Learning Approach"
    family = "private"

    variant: Literal["fo", "hf"] = option(
        "fo", "First-order, or with a finite-difference Hessian product."
    )
    alpha: float | None = option(
        None, "α: the size of the personal step; null is half of `train.lr`.", least=0
    )
    epsilon: float = option(
        1e-3, "ε of the finite difference, in `hf`.", above=0, when={"variant": ["hf"]}
    )
    adapt_on: Literal["rows", "batch"] = option(
        "rows",
        "The step before scoring takes the gradient on all training rows, or on one batch as in the paper.",
    )

    async def update(self, client: Client, shared: Weights) -> None:
        client.send((await client.train(shared, step=self.step)).weights)

    def rate(self, ops: Ops) -> float:
        return ops.lr / 2 if self.alpha is None else self.alpha

    def adapt(self, w: Weights, batch: Batch, ops: Ops) -> Weights:
        return w - self.rate(ops) * ops.grad(w, batch)

    def step(self, w: Weights, batch: Batch, ops: Ops) -> Weights:
        g = ops.grad(self.adapt(w, ops.draw(), ops), batch)
        if self.variant == "hf":
            third, nudge = ops.draw(), self.epsilon * g
            g = g - self.rate(ops) * (ops.grad(w + nudge, third) - ops.grad(w - nudge, third)) / (
                2 * self.epsilon
            )
        return w - ops.lr * g

    def accumulate(
        self, carry: tuple[Weights, Weights], batch: Batch, ops: Ops
    ) -> tuple[Weights, Weights]:
        """Add one batch's part of w − α·∇f(w). The context is the number of batches, with a short one as a fraction."""
        w, adapted = carry
        return w, adapted - ops.grad(w, batch) * (self.rate(ops) / ops.context)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        if self.adapt_on == "batch":
            rows = client.some(client.batch, "adapt")
            trained = await client.train(
                shared, rows=rows, epochs=1, step=self.adapt, stream="tune"
            )
        else:
            batches = sum(client.step_weights) / client.epochs
            start = (shared, shared)
            trained = await client.train(
                start, epochs=1, step=self.accumulate, context=batches, stream="tune"
            )
        return Predictor(shared | trained.carry[-1].parameters())
