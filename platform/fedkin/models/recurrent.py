"""LEAF's LSTM, which predicts the next character at every position."""

from torch import Tensor, nn

from fedkin.models.parts import Shape


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int, embedding: int, width: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, embedding)
        self.lstm = nn.LSTM(embedding, width, depth, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(ids))[0]).transpose(1, 2)


def lstm(
    shape: Shape, classes: int, embedding: int = 8, width: int = 256, depth: int = 2
) -> nn.Module:
    """For `next-token` on characters."""
    return Recurrent(classes, embedding, width, depth)
