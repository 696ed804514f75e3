"""Labelled texts, as a table of one column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedkin.data.dataset import Dataset, numbered
from fedkin.data.settings import Data
from fedkin.data.tabular.columns import Column, Field


def from_texts(name: str, texts: Sequence[str], labels: Sequence[Any], settings: Data) -> Dataset:
    column = Column.of_texts(Field(name, "text"), texts, np.arange(len(texts)))
    return Dataset([column], "tokens" if settings.tokens else "features", *numbered(labels))
