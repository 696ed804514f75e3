"""Finds the values inside nested containers, such as a call's arguments or a model's output."""

from collections import deque
from typing import Any


def leaves_of(tree: Any) -> list[Any]:
    """Return, in order, whatever in nested tuples, lists and dicts is no such container itself."""
    if not isinstance(tree, tuple | list | deque | dict):
        return [tree]
    children = tree.values() if isinstance(tree, dict) else tree
    return [leaf for child in children for leaf in leaves_of(child)]
