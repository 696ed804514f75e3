from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedkin import Batch, Client, Federation, Ops, Scores, Sizes, Weights, mix, option
from fedkin.methods._features import divergence
from fedkin.methods.local import Local, own

Packed = tuple[Weights, dict[str, tuple[Tensor, Tensor]]]
"""The tensors that travel whole, and two factors for each of the others."""


def packed(model: Weights, energy: float) -> Packed:
    factors = {}
    for key, value in model.parameters().items():
        if value.dim() > 1 and energy < 1:
            u, s, v = torch.linalg.svd(value.flatten(1), full_matrices=False)
            rank = 1 + int((s.square().cumsum(0) < energy * s.square().sum()).sum())
            if rank * (len(u) + v.shape[1]) < value.numel():
                factors[key] = u[:, :rank] * s[:rank], v[:rank].clone()
    return model.without(factors), factors


def unpacked(message: Packed, like: Weights) -> Weights:
    return (
        like
        | message[0]
        | Weights({key: (u @ v).view(like[key].shape) for key, (u, v) in message[1].items()})
    )


@dataclass(frozen=True)
class FedKD:
    """A client's own model and a shared one teach each other their logits and features. Matrices travel as SVDs."""

    paper = "Wu et al., 2022: Communication-efficient federated learning via knowledge distillation"
    family, mixed_models, reads_features, reads_rounds, tasks = (
        "architectures",
        True,
        True,
        True,
        ("classification",),
    )

    lam: float = option(
        1.0, "The weight of what the models teach each other.", least=0, tune=(0.1, 1.0, 10.0)
    )
    first_energy: float = option(
        0.95, "The share of Σσ² that a matrix keeps at the start.", above=0, most=1
    )
    last_energy: float = option(0.98, "And in the last round.", above=0, most=1)
    shared_model: str | None = option(
        None, "The shared model; null is the clients' largest.", names="model"
    )

    def modules(self, sizes: Sizes) -> dict[str, nn.Module]:
        return {"projection": nn.Linear(sizes.features, sizes.features, bias=False)}

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights(self.shared_model)

    def round(self, fed: Federation, shared: Weights) -> Weights:
        energy = self.first_energy + (self.last_energy - self.first_energy) * min(
            1, fed.round / max(fed.rounds, 1)
        )
        uploads = fed.call(self.update, fed.sample(), packed(shared, energy), energy).values()
        return mix([unpacked(upload, shared) for upload in uploads], [1] * len(uploads))

    async def update(self, client: Client, message: Packed, energy: float) -> Packed:
        shared = unpacked(message, client.initial_weights(self.shared_model))
        start = (
            own(client),
            shared,
            client.state.get("projection") or client.initial_weights("projection"),
        )
        client.state["own"], shared, client.state["projection"] = (
            await client.train(start, loss=self.loss)
        ).carry
        return packed(shared, energy)

    def loss(self, batch: Batch, ops: Ops) -> tuple[Tensor, Tensor]:
        z, theirs = (ops.features(batch.x, part) for part in ops.parts[:2])
        logits, other = ops.head(z), ops.head(theirs, ops.parts[1])
        fit = ops.criterion(logits, batch.y).mean() + ops.criterion(other, batch.y).mean()
        taught = (
            divergence(other, logits)
            + divergence(logits, other)
            + (z - ops.forward(theirs, ops.parts[2])).square().mean(1)
        )
        return fit, self.lam * taught / fit.detach().clamp_min(0.1)

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(Local().personal, shared_model=shared)
