"""Turns texts into rows of token ids, by characters or by a pretrained model's tokenizer.

In a row, 0 is always padding. A reader whose own token 0 means something else has a `shift` of 1,
which is added to all its tokens.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkin.hub import base as hub
from fedkin.hub.base import Base
from fedkin.storage import memory

PADDING = ""
UNKNOWN = "\ufffd"
TEXTS_AT_ONCE = 4096
NO_LIMIT = 1 << 20
"""The longest row that a reader without a limit of its own takes."""


@dataclass(frozen=True)
class Characters:
    """A reader for which each character is a token. 0 is padding, and 1 an unknown character."""

    alphabet: str

    shift = 0
    longest = NO_LIMIT

    @classmethod
    def of(cls, texts: Sequence[str], fewest: int) -> "Characters":
        """Take each ASCII character that occurs, and each other that occurs `fewest` times."""
        counts: Counter[str] = Counter()
        for text in texts:
            counts.update(text)
        alphabet = [
            character
            for character, count in counts.items()
            if (count >= fewest or character.isascii()) and character != UNKNOWN
        ]
        return cls("".join(sorted(alphabet)))

    @property
    def size(self) -> int:
        """The number of different tokens."""
        return len(self.alphabet) + 2

    def names(self) -> list[str]:
        """Return the text of each token."""
        return [PADDING, UNKNOWN, *self.alphabet]

    def tokens(self, texts: Sequence[str], most: int | None = None) -> list[list[int]]:
        """Return the tokens of each text, or only the first `most` of them."""
        token_of = {character: token for token, character in enumerate(self.alphabet, 2)}
        return [[token_of.get(character, 1) for character in text[:most]] for text in texts]


@dataclass(frozen=True)
class Tokenizer(Base):
    """A reader that uses the tokenizer of a pretrained model."""

    shift = 1

    @property
    def _tokenizer(self) -> Any:
        return hub.tokenizer(Base(self.name, self.revision))

    @property
    def _config(self) -> Any:
        return self.load("AutoConfig").get_text_config()

    @property
    def size(self) -> int:
        """The number of different tokens."""
        return self._config.vocab_size

    @property
    def longest(self) -> int:
        """The most tokens that the model takes in one row."""
        positions = getattr(self._config, "max_position_embeddings", None) or NO_LIMIT
        return min(self._tokenizer.model_max_length, positions)

    def names(self) -> list[str]:
        """Return the text of each token."""
        return self._tokenizer.batch_decode([[token] for token in range(self.size)])

    def tokens(self, texts: Sequence[str], most: int | None = None) -> list[list[int]]:
        """Return the tokens of each text, which is cut short if it has more than `most`."""
        rows = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            batch = list(texts[start : start + TEXTS_AT_ONCE])
            rows += self._tokenizer(batch, truncation=bool(most), max_length=most)["input_ids"]
        return rows


Reader = Characters | Tokenizer


def stored(described: Mapping[str, Any]) -> Reader:
    """Rebuild a reader from its fields, as an export holds them."""
    return Characters(**described) if "alphabet" in described else Tokenizer(**described)


def padded(rows: Sequence[Sequence[int]], width: int, shift: int, padding: int = 0) -> np.ndarray:
    """Put rows of tokens into one array, [rows, width].

    Args:
        rows: The tokens of each row, of which none has more than `width`.
        width: The length of a row in the result.
        shift: What is added to each token.
        padding: What fills the end of a short row.
    """
    memory.require(
        4 * len(rows) * width,
        f"{len(rows):,} rows of {width:,} tokens",
        "Set a smaller data.tokens.",
    )
    ids = np.full((len(rows), width), padding - shift, np.int32)
    for row, row_tokens in zip(ids, rows):
        row[: len(row_tokens)] = row_tokens
    return ids + shift


def encode(
    readers: Sequence[Reader | None], texts: Sequence[str], width: int, ends: bool = False
) -> np.ndarray:
    """Turn texts into a model's inputs.

    Args:
        readers: One reader for each tokenizer among a run's models. None gives only padding.
        texts: The texts.
        width: The number of tokens in a row.
        ends: Whether a longer text gives its end, and not its start.

    Returns:
        The ids, [texts, width], or [texts, readers, width] if there are several readers.
    """
    by_reader = [_encode_with(reader, texts, width, ends) for reader in readers]
    return by_reader[0] if len(readers) == 1 else np.stack(by_reader, 1)


def _encode_with(reader: Reader | None, texts: Sequence[str], width: int, ends: bool) -> np.ndarray:
    if reader is None:
        return np.zeros((len(texts), width), np.int32)
    rows = [row[-width:] for row in reader.tokens(texts)] if ends else reader.tokens(texts, width)
    return padded(rows, width, reader.shift)
