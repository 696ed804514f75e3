"""FedCAC, in which each client marks its most sensitive weights as critical.

A client's critical weights are averaged over its partners, whose masks overlap most with its mask.
Its other weights are averaged over all clients.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkin import Client, Each, Federation, Scores, Weights, mix, option
from fedkin.methods import fedavg


def unpacked(bits: np.ndarray, count: int) -> Tensor:
    """Return the mask of `count` flags that `np.packbits` packed."""
    return torch.from_numpy(np.unpackbits(bits, count=count)).bool()


@dataclass(frozen=True)
class State:
    """What the server keeps between rounds."""

    shared: Weights
    """The mean of the last round's uploads."""
    critical: dict[int, tuple[np.ndarray, Tensor]]
    """Each client's mask as bits, and its partners' mean inside it."""

    def start_of(self, client: int) -> Weights:
        """Return the shared model, with the partners' mean in the client's critical entries."""
        if client not in self.critical:
            return self.shared
        bits, values = self.critical[client]
        vector = self.shared.vector()
        return self.shared.with_vector(vector.masked_scatter(unpacked(bits, len(vector)), values))


@dataclass(frozen=True)
class FedCAC:
    """A client's most sensitive weights are averaged only with ever fewer clients like it."""

    paper = (
        "Wu et al., 2023: Bold but Cautious: Unlocking the Potential of Personalized Federated"
        " Learning through Cautiously Aggressive Collaboration"
    )
    family = "private"

    tau: float = option(
        0.5, "τ: the share of each tensor that is critical.", least=0, most=1, tune=(0.1, 0.5, 0.9)
    )
    beta: float = option(100.0, "β: the round after which clients have no partners.", above=0)

    def start(self, fed: Federation) -> State:
        return State(fed.initial_weights(), {})

    def round(self, fed: Federation, state: State) -> State:
        starts = Each({client: state.start_of(client) for client in fed.sample()})
        replies = fed.call(self.update, fed.sample(), starts)
        models, packed_masks = zip(*replies.values())
        vectors = torch.stack([model.vector() for model in models])
        masks = torch.stack([unpacked(bits, vectors.shape[1]) for bits in packed_masks])
        partners = self.partners(masks, fed.round)
        critical = dict(state.critical)
        for row, client in enumerate(replies):
            partners_mean = vectors[partners[row]].mean(0)
            critical[client] = (packed_masks[row], partners_mean[masks[row]])
        return State(mix(models, replies.sizes.values()), critical)

    def partners(self, masks: Tensor, round: int) -> Tensor:
        """Return who are each client's partners, [clients, clients], from [clients, parameters].

        The overlap that they need rises from the mean of all pairs to the largest in round β.
        """
        diagonal = torch.eye(len(masks), dtype=torch.bool)
        differing = torch.cdist(masks.double(), masks.double(), 1)
        overlap = 1 - differing / (2 * masks.sum(1, keepdim=True).clamp_min(1))
        pairs = overlap[~diagonal] if len(masks) > 1 else overlap
        threshold = pairs.mean() + round / self.beta * (pairs.max() - pairs.mean())
        return diagonal | (overlap >= threshold)

    async def update(self, client: Client, start: Weights) -> tuple[Weights, np.ndarray]:
        """Return the trained model w, and as bits the mask of the largest |w · Δw|."""
        result = await client.train(start)
        model = result.weights
        mask = (model * (model - start)).map(self.most_sensitive)
        return model, np.packbits(mask.vector().numpy())

    def most_sensitive(self, sensitivity: Tensor) -> Tensor:
        """Mark the largest share τ of a tensor's entries. One that did not move is never marked."""
        size = sensitivity.abs()
        count = int(self.tau * size.numel())
        if not count:
            return torch.zeros_like(size, dtype=torch.bool)
        least = size.flatten().topk(count).values[-1]
        return (size > 0) & (size >= least)

    def admit(self, fed: Federation, state: State) -> State:
        """Run a round among the newcomers, which leaves the shared model as it is."""
        return replace(state, critical=self.round(fed, state).critical)

    def evaluate(self, fed: Federation, state: State) -> Scores:
        starts = Each({client: state.start_of(client) for client in fed.clients})
        return fed.score(fedavg.as_given, starts, shared_model=state.shared)
