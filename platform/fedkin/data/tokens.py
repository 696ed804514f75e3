"""Text as token ids: by characters, or by a pretrained model's own tokenizer. In a row, 0 is padding."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkin.hub import base as hub
from fedkin.hub.base import Base
from fedkin.storage import memory

PADDING, UNKNOWN = "", "\ufffd"
TEXTS_AT_ONCE = 4096


@dataclass(frozen=True)
class Characters:
    alphabet: str
    shift = 0
    """What a row adds to a token's number."""

    @classmethod
    def of(cls, texts: Sequence[str], fewest: int) -> "Characters":
        """All of ASCII that occurs, and other characters that occur so many times."""
        counts = Counter[str]()
        for text in texts:
            counts.update(text)
        return cls(
            "".join(
                sorted(
                    x
                    for x, count in counts.items()
                    if (count >= fewest or x.isascii()) and x != UNKNOWN
                )
            )
        )

    @property
    def size(self) -> int:
        return len(self.alphabet) + 2

    def names(self) -> list[str]:
        return [PADDING, UNKNOWN, *self.alphabet]

    def tokens(self, texts: Sequence[str], most: int | None = None) -> list[list[int]]:
        number = {character: place for place, character in enumerate(self.alphabet, 2)}
        return [[number.get(character, 1) for character in text[:most]] for text in texts]


@dataclass(frozen=True)
class Tokenizer(Base):
    shift = 1

    @property
    def _own(self) -> Any:
        return hub.tokenizer(Base(self.name, self.revision))

    @property
    def size(self) -> int:
        return self.load("AutoConfig").get_text_config().vocab_size

    @property
    def longest(self) -> int:
        """The most tokens that the model takes."""
        config = self.load("AutoConfig").get_text_config()
        return min(
            self._own.model_max_length, getattr(config, "max_position_embeddings", None) or 1 << 20
        )

    def names(self) -> list[str]:
        return self._own.batch_decode([[token] for token in range(self.size)])

    def tokens(self, texts: Sequence[str], most: int | None = None) -> list[list[int]]:
        parts = (
            list(texts[start : start + TEXTS_AT_ONCE])
            for start in range(0, len(texts), TEXTS_AT_ONCE)
        )
        return [
            ids
            for part in parts
            for ids in self._own(part, truncation=bool(most), max_length=most)["input_ids"]
        ]


Reader = Characters | Tokenizer


def stored(described: Mapping[str, Any]) -> Reader:
    return Characters(**described) if "alphabet" in described else Tokenizer(**described)


def padded(rows: Sequence[Sequence[int]], width: int, shift: int, padding: int = 0) -> np.ndarray:
    memory.require(
        4 * len(rows) * width,
        f"{len(rows):,} rows of {width:,} tokens",
        "Set a smaller data.tokens.",
    )
    found = np.full((len(rows), width), padding - shift, np.int32)
    for row, ids in zip(found, rows):
        row[: len(ids)] = ids
    return found + shift


def encode(
    readers: Sequence[Reader | None], texts: Sequence[str], width: int, ends: bool = False
) -> np.ndarray:
    """[texts, width], or [texts, readers, width] for several. A long text gives its start, or if it `ends` its end."""

    def of(reader: Reader | None) -> np.ndarray:
        if reader is None:
            return np.zeros((len(texts), width), np.int32)
        rows = (
            [ids[-width:] for ids in reader.tokens(texts)] if ends else reader.tokens(texts, width)
        )
        return padded(rows, width, reader.shift)

    return of(readers[0]) if len(readers) == 1 else np.stack(list(map(of, readers)), 1)
