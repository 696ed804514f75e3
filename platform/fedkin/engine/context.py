"""What a loss, a step or a readout is given beside its batch, and how it names the networks that it applies."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fedkin.core import trees
from fedkin.core.weights import Weights
from fedkin.modules.split import View

Network = int | Weights
"""One of `ops.parts`, or `Weights` out of `ops.context`."""


class Context:
    """One client's constants. Each `Weights` becomes an object of its own, so that its place is known from it."""

    def __init__(self, tree: Any = None) -> None:
        leaves, self._shape = tree_flatten(tree, is_leaf=lambda node: hasattr(node, "_fields"))
        for leaf in leaves:
            if not isinstance(leaf, Weights | Tensor | Real | str | None):
                raise TypeError(
                    f"A context has Weights, tensors and numbers in tuples, lists and dicts; no {type(leaf).__name__}."
                )
        self.leaves = [Weights(dict(x.items()), x.layout) if isinstance(x, Weights) else x for x in leaves]
        models = tuple((x.layout.model, frozenset(x)) if isinstance(x, Weights) else None for x in leaves)
        self.form: Hashable = None if tree is None else (str(self._shape), models)
        self._versions = trees.versions(self.leaves)

    def of(self, leaves: Sequence[Any]) -> Any:
        """The tree, with these in its leaves' places."""
        return tree_unflatten(leaves, self._shape)

    def require_unchanged(self) -> None:
        if self._versions and trees.versions(self.leaves) != self._versions:
            raise TypeError("A tensor of ops.context was changed in place, and a context is constant.")


NO_CONTEXT = Context()


class Passes:
    """The part of `Ops` that applies networks. A place counts the trained parts, and then the context's leaves."""

    parts: range
    _context: Context

    @property
    def _leaves(self) -> Sequence[Any]:
        return self._context.leaves

    @property
    def context(self) -> Any:
        return self._context.of(self._leaves)

    def _apply(self, place: int, view: View, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _place(self, of: Network) -> int:
        if isinstance(of, int):
            return self.parts[of]
        for place, leaf in enumerate(self._leaves):
            if leaf is of:
                return len(self.parts) + place
        raise TypeError("Only one of ops.parts, or Weights as they come out of ops.context, can be applied.")

    def forward(self, x: Tensor, of: Network = 0) -> Tensor:
        return self._apply(self._place(of), "whole", x)

    def features(self, x: Tensor, of: Network = 0) -> Tensor:
        return self._apply(self._place(of), "features", x)

    def head(self, z: Tensor, of: Network = 0) -> Tensor:
        return self._apply(self._place(of), "head", z)


def require_keys(weights: Weights, view: View) -> None:
    layers = weights.layout.layers
    needed = {"whole": layers, "features": layers[:-1], "head": layers[-1:]}[view]
    if missing := [key for layer in needed for key in layer.keys if key not in weights]:
        raise ValueError(f"These weights lack {', '.join(sorted(missing))}; join the parts with `|`.")
