"""PLayer-FL, which shares the early layers and keeps the later ones private.

In the first round each client trains for an epoch, takes a gradient g on one batch, and uploads
F_l, the sum over layers 1 to l of the mean of (θ·g)². The model is cut at the first l where the
clients' summed F_{l+1} / F_l exceeds t. From then on, layers 1 to l are averaged as in FedAvg.

The default of t is ours, since the authors' code fixes a cut for each data set. So is sharing all
but the head where nothing jumps.
"""

from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from fedkin import Client, Federation, Scores, Weights, option
from fedkin.inspection.sensitivity import sensitivity
from fedkin.methods import _split


def ratios_of(total: Tensor) -> list[float | None]:
    """Return F_{l+1} / F_l for l = 1..L−1 from the L sensitivities, with None while F_l is 0."""
    return [float(after / before) if before > 0 else None for before, after in pairwise(total)]


def first_jump(total: Tensor, threshold: float) -> int | None:
    """Return the first l, counted from 1, with F_{l+1} / F_l above the threshold, if any."""
    for layer, ratio in enumerate(ratios_of(total), 1):
        if ratio is not None and ratio > threshold:
            return layer
    return None


@dataclass(frozen=True)
class PLayerFL:
    """Shares the early layers, up to the one after which sensitivity jumps."""

    paper = (
        "Elhussein, Pollet and Gürsoy, 2026: PLayer-FL: A Principled Approach to Personalized"
        " Layer-wise Cross-Silo Federated Learning, https://arxiv.org/abs/2502.08829"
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
        """Return the server's state, which is the shared layers, or None until the cut is known."""
        if self.split is None:
            return None
        self.log_cut(fed, self.split)
        return fed.initial_weights().first(self.split)

    def round(self, fed: Federation, shared: Weights | None) -> Weights:
        if shared is None:
            cut = self.find_cut(fed)
            self.log_cut(fed, cut)
            return fed.call(self.finish, fed.sample(), cut).mean()
        return fed.call(_split.update, fed.sample(), shared).mean()

    def find_cut(self, fed: Federation) -> int:
        """Have the clients measure F_l, and return the number of layers to share."""
        replies = fed.call(self.measure, fed.sample(), fed.initial_weights())
        total = replies.total()
        jump = first_jump(total, self.threshold)
        fed.log(sensitivity=total, ratios=ratios_of(total), fallback=jump is None)
        layers = len(total)
        measured = layers - 1 if jump is None else jump
        return self.choose(fed, measured, layers)

    def choose(self, fed: Federation, measured: int, layers: int) -> int:
        """Return the cut that is used, for a model of so many layers. The control replaces this."""
        return measured

    def log_cut(self, fed: Federation, cut: int) -> None:
        """Log where the model is cut, and the fraction of its parameters that is shared."""
        model = fed.initial_weights()
        shared = model.first(cut)
        names = [layer.name for layer in model.layout.layers]
        fed.log(
            split=cut,
            split_layer=names[cut - 1] if cut else None,
            layer_names=names,
            shared_fraction=len(shared.vector()) / len(model.vector()),
        )

    async def measure(self, client: Client, initial: Weights) -> Tensor:
        """Train for an epoch, and return F_l for each layer from the gradient on one batch."""
        result = await client.train(initial, epochs=1)
        gradient = await client.grad(result.weights, client.some(client.batch, "probe"))
        return sensitivity(result.weights, gradient)

    async def finish(self, client: Client, cut: int) -> None:
        """Do the first round's training, now that the cut is known.

        The same stream repeats the measured epoch, so the others follow it under one optimiser.
        """
        await _split.update(client, client.initial.first(cut))

    def evaluate(self, fed: Federation, shared: Weights | None) -> Scores:
        if shared is None:
            shared = fed.initial_weights()
        return fed.score(_split.personal, shared)
