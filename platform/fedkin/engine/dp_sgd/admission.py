"""Decides whether one pass over a batch may stand in for a pass over each row.

A sample cannot show that: a model that cuts a batch to its longest row mixes only rows of different
lengths. So the model must also pass the stacked path's screening, which follows every value of its
traced pass.
"""

import copy

import torch
from torch import Tensor, nn

from fedkin.core.seeding import seeded
from fedkin.engine.compile.samples import perturbed
from fedkin.engine.compile.screening import Screening
from fedkin.engine.dp_sgd.gradients import by_layer, multiplied_out, row_by_row
from fedkin.engine.refusals import Unstackable, first_line
from fedkin.engine.requests import Batch
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.module_tools import load, set_mode

TOLERANCE = 2e-3
SAMPLE_SIZES = (3, 5)
"""There are two, so that no other axis passes for that of the rows by having its length."""
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def screen_for_batching(model: Architecture, trained: list[str]) -> Screening:
    """Check that the batched way gives a model's true gradient for each row.

    Args:
        model: The model. None of its example rows is used.
        trained: The names of the parameters that take a gradient.

    Returns:
        The screening that the model passed, which must still admit each length of batch.

    Raises:
        Unstackable: If the model must be trained one row at a time.
    """
    try:
        with seeded("sample"):
            stand_in = with_synthetic_rows(model)
            screening = Screening(stand_in, training=True)
            screening.admit([1])
            _require_agreement(stand_in, trained)
    except Unstackable:
        raise
    except Exception as error:  # Whatever the batched way cannot do, the oracle does.
        raise Unstackable(f"its layers hide the rows' gradients ({first_line(error)})") from error
    return screening


def with_synthetic_rows(model: Architecture) -> Architecture:
    """Return the same model, with example rows that are drawn from the global generator."""
    stand_in = copy.copy(model)
    stand_in.identity = f"{model.identity}/synthetic"
    stand_in.recalled = None
    stand_in.example = _synthetic_rows(model.example, 8)
    return stand_in


def _synthetic_rows(like: Tensor, count: int) -> Tensor:
    """Return rows that are nobody's, since no private row may decide which way is taken.

    Rows of tokens get different lengths.
    """
    shape = (count, *like.shape[1:])
    if like.is_floating_point():
        return torch.randn(shape)
    lengths = torch.randint(1, shape[-1] + 1, (*shape[:-1], 1))
    tokens = torch.randint(1, 3, shape, dtype=like.dtype)
    return tokens * (torch.arange(shape[-1]) < lengths)


def _require_agreement(model: Architecture, trained: list[str]) -> None:
    """Raise `Unstackable` unless both ways give the same gradients, under non-zero weights."""
    module = model.copy()
    tensors = load(module, perturbed(model.initial))
    parameters = {key: tensors[key] for key in trained}
    set_mode(module, True)
    for layer in module.modules():
        if isinstance(layer, DROPOUTS):
            layer.eval()

    def loss(batch: Batch) -> Tensor:
        return module(batch.x).sin().flatten(1).sum(1)

    for count in SAMPLE_SIZES:
        x = _synthetic_rows(model.example, count)
        batched, _ = by_layer(module, parameters, loss, Batch(x, x))
        expected, _ = row_by_row(module, parameters, loss, Batch(x, x))
        if not are_close(multiplied_out(batched), multiplied_out(expected)):
            raise Unstackable("its layers hide the rows' gradients")


def are_close(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    """Say whether two sets of gradients are the same up to rounding."""
    total_norm = float(torch.stack([value.norm() for value in expected.values()]).norm())
    return all(
        (actual[key] - value).norm() <= TOLERANCE * (value.norm() + 1e-3 * total_norm)
        for key, value in expected.items()
    )
