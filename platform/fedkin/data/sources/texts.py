"""Labelled texts, as a table of one column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedkin.data.dataset import Dataset, numbered
from fedkin.data.settings import Data
from fedkin.data.tabular.columns import Column, Field


def from_texts(name: str, texts: Sequence[str], labels: Sequence[Any], settings: Data) -> Dataset:
    """Make a data set whose one input is a column of text.

    Args:
        name: The column's name.
        texts: Each row's text.
        labels: Each row's class.
        settings: The config's `data`, whose `tokens` says whether a model reads the text as tokens.
    """
    column = Column.of_texts(Field(name, "text"), texts, np.arange(len(texts)))
    numbers, class_names = numbered(labels)
    return Dataset([column], "tokens" if settings.tokens else "features", numbers, class_names)
