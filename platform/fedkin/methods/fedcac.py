from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkin import Client, Each, Federation, Scores, Weights, mix, option
from fedkin.methods import fedavg


@dataclass(frozen=True)
class State:
    shared: Weights
    critical: dict[int, tuple[np.ndarray, Tensor]]
    """Each client's mask as bits, and its partners' mean inside it."""

    def start_of(self, client: int) -> Weights:
        if client not in self.critical:
            return self.shared
        (bits, values), vector = self.critical[client], self.shared.vector()
        return self.shared.with_vector(vector.masked_scatter(unpacked(bits, len(vector)), values))


def unpacked(bits: np.ndarray, count: int) -> Tensor:
    return torch.from_numpy(np.unpackbits(bits, count=count)).bool()


@dataclass(frozen=True)
class FedCAC:
    """A client's most sensitive weights are averaged only with clients like it, and ever fewer of them."""

    paper = (
        "Wu et al., 2023: Bold but Cautious: Unlocking the Potential of Personalized Federated Learning through"
        " Cautiously Aggressive Collaboration"
    )
    family = "private"

    tau: float = option(
        0.5, "τ: the share of each tensor that is critical.", least=0, most=1, tune=(0.1, 0.5, 0.9)
    )
    beta: float = option(100.0, "β: the round after which clients have no partners.", above=0)

    def start(self, fed: Federation) -> State:
        return State(fed.initial_weights(), {})

    def round(self, fed: Federation, state: State) -> State:
        replies = fed.call(
            self.update, fed.sample(), Each({i: state.start_of(i) for i in fed.sample()})
        )
        models, bits = zip(*replies.values())
        vectors, itself = (
            torch.stack([model.vector() for model in models]),
            torch.eye(len(models), dtype=torch.bool),
        )
        masks = torch.stack([unpacked(own, vectors.shape[1]) for own in bits])
        overlap = 1 - torch.cdist(masks.double(), masks.double(), 1) / (
            2 * masks.sum(1, keepdim=True).clamp_min(1)
        )
        pairs = overlap[~itself] if models[1:] else overlap
        partners = itself | (
            overlap >= pairs.mean() + fed.round / self.beta * (pairs.max() - pairs.mean())
        )
        critical = {
            i: (b, vectors[own].mean(0)[mask])
            for i, b, own, mask in zip(replies, bits, partners, masks)
        }
        return State(mix(models, replies.sizes.values()), state.critical | critical)

    async def update(self, client: Client, start: Weights) -> tuple[Weights, np.ndarray]:
        trained = (await client.train(start)).weights
        return trained, np.packbits((trained * (trained - start)).map(self.top).vector().numpy())

    def top(self, change: Tensor) -> Tensor:
        """An entry that did not move is never critical."""
        size, count = change.abs(), int(self.tau * change.numel())
        return (size > 0) & (size >= size.flatten().topk(count).values[-1]) if count else size < 0

    def admit(self, fed: Federation, state: State) -> State:
        return replace(state, critical=self.round(fed, state).critical)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        starts = Each({client: state.start_of(client) for client in fed.clients})
        return fed.score(fedavg.as_given, starts, shared_model=state.shared)
