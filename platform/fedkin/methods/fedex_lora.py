from dataclasses import dataclass

from fedkin import Client, Federation, Weights, mix
from fedkin.methods._lora import part, renamed
from fedkin.methods.fedavg import FedAvg


def products(model: Weights) -> Weights:
    """BA of each adapter, under the name of its residual."""
    a, b = renamed(model, "lora_A", "residual"), renamed(model, "lora_B", "residual")
    return a.map(lambda a, b: (b.flatten(1) @ a.flatten(1)).view(-1, *a.shape[1:]), b)


@dataclass(frozen=True)
class FedExLoRA(FedAvg):
    """FedAvg on LoRA, made exact: what averaging A and B apart misses is added to the base."""

    paper = "Singhal, Ponkshe and Vepakomma, 2025: FedEx-LoRA: Exact Aggregation for Federated and Efficient Fine-Tuning"
    family, adapters = "adapters", "residual"

    def round(self, fed: Federation, shared: Weights) -> Weights:
        replies = fed.call(self.adapt, fed.sample(), shared)
        shares = [replies.sizes[client] / sum(replies.sizes.values()) for client in replies]
        mean = mix(list(replies.values()), shares)
        residual = part(shared, "residual") - products(mean)
        for upload, share in zip(replies.values(), shares):
            residual = residual + products(upload) * share
        return shared | mean | residual

    async def adapt(self, client: Client, shared: Weights) -> Weights:
        residual = part(shared, "residual")
        return (await client.train(shared, frozen=residual)).weights.without(residual)
