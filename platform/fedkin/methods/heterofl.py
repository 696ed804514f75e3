"""HeteroFL, in which a client of width ρ trains only that share of each hidden layer's units.

A sub-model here is the whole model under a mask, so it saves bytes but no time.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedkin import Batch, Client, Each, Federation, Ops, Predictor, Scores, Weights, option
from fedkin.methods.local import with_local_statistics


def sliced(model: Weights, width: float, shift: int) -> tuple[Weights, Weights]:
    """Cut a sub-model out of a model. The first layer keeps all inputs, and the last all outputs.

    Args:
        model: The whole model.
        width: The share ρ of each hidden layer's units that the sub-model has.
        shift: The first of those units. The window wraps round at the end of a layer.

    Returns:
        The mask of the sub-model's entries, and the factors on the weights under which the whole
        model computes what the sub-model does: 0 outside the mask, and 1/ρ in its hidden layers.
    """
    masks = {}
    factors = {}
    previous_kernel = None
    layers = model.layout.layers
    norms = model.typed("norm")
    for layer in layers:
        is_last = layer is layers[-1]
        for key, value in model.of([layer]).parameters().items():
            mask = torch.ones(len(value)) if is_last else _window(len(value), width, shift)
            if value.dim() > 1:
                mask = mask[:, None] * _input_mask(value, previous_kernel, width, shift)
                previous_kernel = value
            trailing_axes = [1] * (value.dim() - mask.dim())
            masks[key] = mask.view(*mask.shape, *trailing_axes).expand(value.shape).contiguous()
            factors[key] = masks[key] / (1 if is_last or key in norms else width)
    return Weights(masks, model.layout), Weights(factors, model.layout)


def _window(units: int, width: float, shift: int) -> Tensor:
    """Return ones for the units of a layer that the sub-model has, and zeros for the others."""
    return ((torch.arange(units) - shift) % units < math.ceil(width * units)).float()


def _input_mask(kernel: Tensor, previous: Tensor | None, width: float, shift: int) -> Tensor:
    """Return the mask over a kernel's inputs, which are the outputs of the previous kernel."""
    inputs = kernel.shape[1]
    if previous is None:
        return torch.ones(inputs)
    # A dense layer after a convolution reads several positions of each channel.
    is_flattened = previous.dim() > kernel.dim() and inputs % len(previous) == 0
    units = len(previous) if is_flattened else inputs
    return _window(units, width, shift).repeat_interleave(inputs // units)


@dataclass(frozen=True)
class HeteroFL:
    """One shared model, of which each client trains a narrower part."""

    paper = (
        "Diao, Ding and Tarokh, 2021: HeteroFL: Computation and Communication Efficient Federated"
        " Learning for Heterogeneous Clients"
    )
    family = "architectures"
    slices = True

    widths: tuple[float, ...] = option(
        (1, 0.875, 0.75, 0.625, 0.5),
        "ρ: dealt to the clients in turn. The paper halves it four times, for layers of up to 512"
        " units.",
        above=0,
        most=1,
    )

    def __post_init__(self) -> None:
        if not self.widths:
            raise ValueError("widths is empty")

    def width_of(self, client: int) -> float:
        """Return a client's ρ."""
        return self.widths[client % len(self.widths)]

    def part(self, model: Weights, client: int, round: int) -> tuple[Weights, Weights]:
        """Return the mask and the factors of a client's sub-model in a round, as `sliced` does."""
        return sliced(model, self.width_of(client), shift=0)

    def start(self, fed: Federation) -> Weights:
        return fed.initial_weights()

    def round(self, fed: Federation, shared: Weights) -> Weights:
        """Send each client its entries of θ, and average each entry over those who trained it."""
        vector = shared.vector()
        entries = {}
        for client in fed.sample():
            mask, _ = self.part(shared, client, fed.round)
            entries[client] = vector[mask.vector() > 0]
        replies = fed.call(self.update, list(entries), Each(entries))
        return shared | replies.mean(otherwise=shared)

    async def update(self, client: Client, entries: Tensor) -> None:
        """Lay the received entries into a model of zeros, train them, and send them back."""
        mask, factors = self.part(client.initial, client.id, client.round)
        flat_mask = mask.vector()
        start = client.initial.with_vector(flat_mask.masked_scatter(flat_mask > 0, entries))
        result = await client.train(start, gradient=self.gradient, context=factors)
        client.send(result.weights.parameters(), weight=1, mask=mask)

    def gradient(self, weights: Weights, batch: Batch, ops: Ops) -> Weights:
        """Return the sub-model's gradient, by the chain rule through the factors."""
        factors = ops.context
        return ops.grad(weights * factors, batch) * factors

    def evaluate(self, fed: Federation, shared: Weights) -> Scores:
        # BatchNorm's statistics are never sent, so a model that needs them exists only on clients.
        shared_model = None if shared.typed("BatchNorm") else shared
        return fed.score(self.personal, shared, shared_model=shared_model)

    async def personal(self, client: Client, shared: Weights) -> Predictor:
        """Predict with the whole model."""
        return Predictor(await with_local_statistics(client, shared))
