from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fedkin import Client, Federation, Scores, Weights, option
from fedkin.inspection.sensitivity import sensitivity
from fedkin.methods import _split


def ratios_of(total: Tensor) -> list[float | None]:
    """F_{l+1} / F_l for l = 1..L−1, undefined while F_l is 0."""
    return [float(after / before) if before > 0 else None for before, after in pairwise(total)]


def first_jump(total: Tensor, threshold: float) -> int | None:
    jumps = (
        place
        for place, ratio in enumerate(ratios_of(total), 1)
        if ratio is not None and ratio > threshold
    )
    return next(jumps, None)


@dataclass(frozen=True)
class PLayerFL:
    """Shares the early layers, up to the one after which sensitivity jumps."""

    paper = (
        "Elhussein, Pollet and Gürsoy, 2026: PLayer-FL: A Principled Approach to Personalized Layer-wise Cross-Silo"
        " Federated Learning, https://arxiv.org/abs/2502.08829"
    )
    family = "private"
    min_layers = 2

    threshold: float = option(
        1.1,
        "t: the cut is at the first layer l with F_{l+1} / F_l above it.",
        above=0,
        tune=(1.02, 1.1, 1.5),
        when={"split": [None]},
    )
    split: int | None = option(
        None, "Share layers 1 to this one, without measuring.", least=0, names="layers"
    )

    def start(self, fed: Federation) -> Weights | None:
        """The state is the shared layers, once the cut is known."""
        return None if self.split is None else self.cut_at(fed, self.split)

    def round(self, fed: Federation, shared: Weights | None) -> Weights:
        if shared is not None:
            return fed.call(_split.update, fed.sample(), shared).mean()
        total = torch.stack(
            list(fed.call(self.measure, fed.sample(), fed.initial_weights()).values())
        ).sum(0)
        jump = first_jump(total, self.threshold)
        fed.log(sensitivity=total, ratios=ratios_of(total), fallback=jump is None)
        cut = self.choose(fed, jump or len(total) - 1, len(total))
        self.cut_at(fed, cut)
        return fed.call(self.finish, fed.sample(), cut).mean()

    def choose(self, fed: Federation, measured: int, layers: int) -> int:
        return measured

    def cut_at(self, fed: Federation, cut: int) -> Weights:
        whole = fed.initial_weights()
        names = [layer.name for layer in whole.layout.layers]
        share = len(whole.first(cut).vector()) / len(whole.vector())
        fed.log(
            split=cut,
            split_layer=names[cut - 1] if cut else None,
            layer_names=names,
            shared_fraction=share,
        )
        return whole.first(cut)

    async def measure(self, client: Client, initial: Weights) -> Tensor:
        trained = (await client.train(initial, epochs=1)).weights
        return sensitivity(trained, await client.grad(trained, client.some(client.batch, "probe")))

    async def finish(self, client: Client, cut: int) -> None:
        # The same stream repeats the measured epoch, so the remaining ones follow it under one optimiser.
        await _split.update(client, client.initial.first(cut))

    def evaluate(self, fed: Federation, shared: Weights | None) -> Scores:
        return fed.score(_split.personal, fed.initial_weights() if shared is None else shared)
