"""What a loss, a step or a readout is given beside its batch, and how it names the networks that it applies."""

from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fedkin.core import lending
from fedkin.core.errors import unknown
from fedkin.core.layout import Layout
from fedkin.core.weights import Weights
from fedkin.inspection.head_split import View

Network = int | Weights
"""One of `ops.parts`, or `Weights` out of `ops.context`."""


class Context:
    """One client's constants. The engine reads `leaves`, and the method's code gets `lent_leaves`."""

    def __init__(self, tree: Any = None) -> None:
        leaves, self._shape = tree_flatten(tree, is_leaf=lambda node: hasattr(node, "_fields"))
        for leaf in leaves:
            if not isinstance(leaf, Weights | Tensor | Real | str | None):
                raise TypeError(
                    f"A context has Weights, tensors and numbers in tuples, lists and dicts; no {type(leaf).__name__}."
                )
        self.leaves = lending.take_back(leaves)
        self.lent_leaves = [
            lending.lend(leaf) if isinstance(leaf, Weights) else leaf for leaf in self.leaves
        ]
        """Each `Weights` is an object of its own, so that its place is known from it."""
        models = tuple(
            (x.layout.model, frozenset(x)) if isinstance(x, Weights) else None for x in leaves
        )
        self.form: Hashable = None if tree is None else (str(self._shape), models)
        self._before = [
            (leaf, leaf.detach().clone()) for leaf in leaves if isinstance(leaf, Tensor)
        ]

    def of(self, leaves: Sequence[Any]) -> Any:
        """The tree, with these in its leaves' places."""
        return tree_unflatten(leaves, self._shape)

    def require_unchanged(self) -> None:
        """Raise an error if a loss, a step or a readout has written to the context, in whatever way."""
        changed = any(not lending.same_values(*pair) for pair in self._before)
        for leaf, lent in zip(self.leaves, self.lent_leaves):
            changed |= isinstance(leaf, Weights) and lending.take_back(lent) is not leaf
        if changed:
            raise TypeError(
                "A tensor of ops.context was changed in place, and a context is constant."
            )


NO_CONTEXT = Context()


class Passes:
    """The part of `Ops` that applies networks. A place counts the trained parts, and then the context's leaves."""

    parts: range
    _context: Context

    @property
    def _leaves(self) -> Sequence[Any]:
        return self._context.lent_leaves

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
        raise TypeError(
            "Only one of ops.parts, or Weights as they come out of ops.context, can be applied."
        )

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
        raise ValueError(
            f"These weights lack {', '.join(sorted(missing))}; join the parts with `|`."
        )


def require_known(keys: Iterable[str], layout: Layout, what: str) -> None:
    """Refuse a tensor that the model does not have, which would otherwise be passed over."""
    strangers = set(keys) - layout.keys
    if strangers:
        raise unknown(f"tensor of {layout.model}, in {what}:", min(strangers), sorted(layout.keys))
