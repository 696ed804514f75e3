"""Decides whether one pass over a batch may stand in for a pass over each row.

A sample cannot show that: a model that cuts a batch to its longest row mixes only rows of different lengths. So the
model must also pass the stacked path's screening, which follows every value of its traced pass.
"""

import copy

import torch
from torch import Tensor, nn

from fedkin.core.seeding import seeded
from fedkin.engine.compile.samples import shaken
from fedkin.engine.compile.screening import Screening
from fedkin.engine.dp_sgd.gradients import by_layer, formed, row_by_row
from fedkin.engine.refusals import Unstackable, first_line
from fedkin.engine.requests import Batch
from fedkin.inspection.architecture import Architecture
from fedkin.inspection.handling import load, set_mode

TOLERANCE = 2e-3
SAMPLE_SIZES = (3, 5)
"""Two, so that no other axis passes for that of the rows by having its length."""
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def _made_up_rows(like: Tensor, count: int) -> Tensor:
    """Return rows that are nobody's, since no private row may decide which way is taken. Tokens are ragged."""
    shape = (count, *like.shape[1:])
    if like.is_floating_point():
        return torch.randn(shape)
    lengths = torch.randint(1, shape[-1] + 1, (*shape[:-1], 1))
    return torch.randint(1, 3, shape, dtype=like.dtype) * (torch.arange(shape[-1]) < lengths)


def _require_agreement(model: Architecture, trained: list[str]) -> None:
    """Raise `Unstackable` unless the quick way gives the oracle's gradients, under weights of which none is zero."""
    module = model.copy()
    tensors = load(module, shaken(model.initial))
    wanted = {key: tensors[key] for key in trained}
    set_mode(module, True)
    for part in module.modules():
        if isinstance(part, DROPOUTS):
            part.eval()

    def loss(batch: Batch) -> Tensor:
        return module(batch.x).sin().flatten(1).sum(1)

    for count in SAMPLE_SIZES:
        x = _made_up_rows(model.example, count)
        quick = formed(by_layer(module, wanted, loss, Batch(x, x))[0])
        plain = formed(row_by_row(module, wanted, loss, Batch(x, x))[0])
        whole = float(torch.stack([value.norm() for value in plain.values()]).norm())
        if not all(
            (quick[key] - x).norm() <= TOLERANCE * (x.norm() + 1e-3 * whole)
            for key, x in plain.items()
        ):
            raise Unstackable("its layers hide the rows' gradients")


def screened(model: Architecture, trained: list[str]) -> Screening:
    """Return the proof that the quick way may serve a model, or raise `Unstackable`."""
    stand_in = copy.copy(model)
    stand_in.recalled = None
    try:
        with seeded("sample"):
            stand_in.example = _made_up_rows(model.example, 8)
            screening = Screening(stand_in, training=True)
            screening.admit([1])
            _require_agreement(stand_in, trained)
    except Unstackable:
        raise
    except Exception as error:  # whatever the quick way cannot do, the oracle does
        raise Unstackable(f"its layers hide the rows' gradients ({first_line(error)})") from error
    return screening
