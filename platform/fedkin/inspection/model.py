"""What scoring and export ask of a model, whichever library it is written in.

A run stores each model's description beside the clients' weights. An export makes a fitted model
of the two again, and from then on only asks it to predict rows. For torch, `Architecture` is the
`Model`, and `exports/torch_models.py` builds the `FittedModel`.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor


class ModelDescription(NamedTuple):
    """All that is needed to predict with a model, beyond its factory and a client's weights."""

    recipe: dict[str, Any]
    """JSON that is stored beside the factory's name and options."""
    constants: dict[str, Tensor]
    """The tensors that are the same for all clients, such as those of frozen layers."""


class Model(Protocol):
    """One model of a run, without any client's weights."""

    def describe(self, *, with_features: bool = False) -> ModelDescription:
        """Return what an export needs of this model.

        Args:
            with_features: Whether the export must also compute the features that the last layer
                reads, as it must for a method with a readout.
        """
        ...


class FittedModel(Protocol):
    """A model with one client's weights in it."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """Map inputs [rows, ...] to float32 logits [rows, outputs, ...]. It may change `x`."""
        ...
