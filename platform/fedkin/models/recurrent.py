"""LEAF's LSTM, which predicts the next character at every position."""

from torch import Tensor, nn

from fedkin.models.declarations import InputNeeds, declares
from fedkin.models.parts import Shape


class Recurrent(nn.Module):
    """An embedding, a stack of LSTM layers, and a dense head that is applied at every position."""

    def __init__(self, vocabulary: int, embedding: int, width: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, embedding)
        self.lstm = nn.LSTM(embedding, width, depth, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        """Map token ids [rows, length] to logits [rows, vocabulary, length]."""
        states, _ = self.lstm(self.tokens(ids))
        return self.head(states).transpose(1, 2)


@declares(InputNeeds(tokens=True, default_task="next-token"))
def lstm(
    shape: Shape, classes: int, embedding: int = 8, width: int = 256, depth: int = 2
) -> nn.Module:
    """For `next-token` on characters."""
    return Recurrent(classes, embedding, width, depth)
