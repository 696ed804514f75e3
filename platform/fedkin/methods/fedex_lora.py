"""FedEx-LoRA, which adds mean(BA) − mean(B)·mean(A) to a residual beside each adapter."""

from dataclasses import dataclass

from torch import Tensor

from fedkin import Client, Federation, Weights, mix
from fedkin.methods._lora import part, renamed
from fedkin.methods.fedavg import FedAvg


def products(model: Weights) -> Weights:
    """Return BA of each adapter, under the name of its residual."""

    def product(a: Tensor, b: Tensor) -> Tensor:
        return (b.flatten(1) @ a.flatten(1)).view(-1, *a.shape[1:])

    return renamed(model, "lora_A", "residual").map(product, renamed(model, "lora_B", "residual"))


@dataclass(frozen=True)
class FedExLoRA(FedAvg):
    """FedAvg on LoRA, made exact: what averaging A and B apart misses is added to the base."""

    paper = (
        "Singhal, Ponkshe and Vepakomma, 2025: FedEx-LoRA: Exact Aggregation for Federated and"
        " Efficient Fine-Tuning"
    )
    family = "adapters"
    adapters = "residual"

    def round(self, fed: Federation, shared: Weights) -> Weights:
        replies = fed.call(self.adapt, fed.sample(), shared)
        shares = [replies.sizes[client] / sum(replies.sizes.values()) for client in replies]
        mean = mix(list(replies.values()), shares)
        residual = part(shared, "residual") - products(mean)
        for upload, share in zip(replies.values(), shares):
            residual = residual + products(upload) * share
        return shared | mean | residual

    async def adapt(self, client: Client, shared: Weights) -> Weights:
        """Train everything but the residuals, and return what was trained."""
        residual = part(shared, "residual")
        result = await client.train(shared, frozen=residual)
        return result.weights.without(residual)
