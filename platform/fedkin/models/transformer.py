"""A small Transformer that classifies rows of token ids. Token 0 is padding."""

import torch
from torch import Tensor, nn

from fedkin.core.errors import InputError
from fedkin.core.rows import VOCABULARY
from fedkin.models.declarations import InputNeeds, declares
from fedkin.models.parts import Shape


class Transformer(nn.Module):
    """Token and position embeddings, encoder layers, a mean over tokens, and a dense head."""

    def __init__(
        self, length: int, classes: int, vocabulary: int, width: int, layers: list[nn.Module]
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width, padding_idx=0)
        self.positions = nn.Embedding(length, width)
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)
        for table in (self.tokens, self.positions):
            table.weight.data.mul_(0.05)

    def forward(self, ids: Tensor) -> Tensor:
        """Map token ids [rows, length] to logits [rows, classes]."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        # The first position is never masked, so that an empty row has something to attend to.
        padding = (ids == 0) & (positions > 0)
        x = self.tokens(ids) + self.positions(positions)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        real = (~padding).unsqueeze(-1)
        mean = (self.norm(x) * real).sum(1) / real.sum(1)
        return self.head(mean)


@declares(InputNeeds(tokens=True, default_length=48))
def transformer(
    shape: Shape,
    classes: int,
    width: int = 32,
    depth: int = 1,
    heads: int = 2,
    dropout: float = 0.1,
    vocabulary: int = VOCABULARY,
) -> nn.Module:
    """An encoder whose outputs are averaged over a row's real tokens."""
    if len(shape) != 1:
        raise InputError(
            f"The transformer needs rows of token ids, and the inputs have shape {shape}."
        )
    layers: list[nn.Module] = [
        nn.TransformerEncoderLayer(
            width, heads, 2 * width, dropout, batch_first=True, norm_first=True
        )
        for _ in range(depth)
    ]
    return Transformer(shape[0], classes, vocabulary, width, layers)
