import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Batch, Client, Each, Federation, Ops, Predictor, Scores, Weights, option
from fedkin.methods.local import settled


def sliced(model: Weights, width: float, shift: int) -> tuple[Weights, Weights]:
    """Which entries a sub-model has, and the factors that make the whole model compute what it does."""

    def window(units: int) -> Tensor:
        return ((torch.arange(units) - shift) % units < math.ceil(width * units)).float()

    masks, factors, before, layers = {}, {}, None, model.layout.layers
    norms = model.typed("norm")
    for layer in layers:
        for key, value in model.of([layer]).parameters().items():
            mask = torch.ones(len(value)) if layer is layers[-1] else window(len(value))
            if value.dim() > 1:
                inputs = value.shape[1]
                flattened = (
                    before is not None and before.dim() > value.dim() and inputs % len(before) == 0
                )
                units = len(before) if before is not None and flattened else inputs
                mask = mask[:, None] * (
                    1 if before is None else window(units).repeat_interleave(inputs // units)
                )
                before = value
            masks[key] = (
                mask.view(*mask.shape, *[1] * (value.dim() - mask.dim()))
                .expand(value.shape)
                .contiguous()
            )
            factors[key] = masks[key] / (1 if layer is layers[-1] or key in norms else width)
    return Weights(masks, model.layout), Weights(factors, model.layout)


@dataclass(frozen=True)
class HeteroFL:
    """One shared model, of which each client trains a narrower part."""

    paper = (
        "Diao, Ding and Tarokh, 2021: HeteroFL: Computation and Communication Efficient Federated Learning for"
        " Heterogeneous Clients"
    )
    family, slices = "architectures", True

    widths: tuple[float, ...] = option(
        (1, 0.875, 0.75, 0.625, 0.5),
        "ρ: dealt to the clients in turn. The paper halves it four times, for layers of up to 512 units.",
        above=0,
        most=1,
    )

    def __post_init__(self) -> None:
        if not self.widths:
            raise ValueError("widths is empty")

    def part(self, model: Weights, client: int, round: int) -> tuple[Weights, Weights]:
        return sliced(model, self.widths[client % len(self.widths)], 0)

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights()

    def round(self, fed: Federation, shared: Weights) -> Weights:
        whole = shared.vector()
        entries = Each(
            {i: whole[self.part(shared, i, fed.round)[0].vector() > 0] for i in fed.sample()}
        )
        return shared | fed.call(self.update, entries, entries).mean(otherwise=shared)

    async def update(self, client: Client, entries: Tensor) -> None:
        mask, factors = self.part(client.initial, client.id, client.round)
        start = client.initial.with_vector(mask.vector().masked_scatter(mask.vector() > 0, entries))
        trained = (await client.train(start, gradient=self.gradient, context=factors)).weights
        client.send(trained.parameters(), weight=1, mask=mask)

    def gradient(self, weights: Weights, batch: Batch, ops: Ops) -> Weights:
        return ops.grad(weights * ops.context, batch) * ops.context

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        return fed.score(
            self.personal, shared, shared_model=None if shared.typed("BatchNorm") else shared
        )

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        return Predictor(await settled(client, shared))
