"""Measures of risks against flags [rows, outcomes], which are 1 for yes, 0 for no and -1 for unknown.

Predictions hold the risk of each outcome, and then the log odds of each. A confident model's risks all round to 1, so
rows are ranked by their log odds. Predictions that hold only risks are ranked by those.
"""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fedkin.tasks.measure import Measure, RowTerms, one_row, share_of_pairs

if TYPE_CHECKING:
    from torch import Tensor

BINS = 10
WIDEST_MARGIN = 500.0


def bounded(logits: "Tensor") -> "Tensor":
    """The logits as doubles in the same order, drawn in where their exponential would otherwise round to 0."""
    logits = logits.double()
    within = logits.clamp(-WIDEST_MARGIN, WIDEST_MARGIN)
    return within + logits.sign() * (logits - within).abs().log1p()


def with_log_odds(yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    """Predictions, from the probabilities of yes and of no. The smaller of the two still has all its digits."""
    log_yes, log_no = (np.log(side.astype(float).clip(np.finfo(float).tiny)) for side in (yes, no))
    return np.hstack([yes, log_yes - log_no])


def of_risks(terms: RowTerms) -> RowTerms:
    """The same terms for predictions that may hold log odds too."""
    return lambda predictions, flags: terms(predictions[:, : flags.shape[1]], flags)


def rankings(predictions: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """The columns by which rows are ranked, one for each outcome."""
    return predictions[:, -flags.shape[1] :]


def _each(terms: RowTerms, predictions: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """The mean over the outcomes that have both a yes and a no."""
    found = np.zeros((len(flags), 2, flags.shape[1]))
    for place, (risk, flag) in enumerate(zip(rankings(predictions, flags).T, flags.T)):
        known = flag >= 0
        if 0 < np.count_nonzero(yes := flag[known] > 0) < len(yes):
            found[known, :, place] = terms(risk[known], yes)
    return found.reshape(len(flags), -1)


def _ranked(risk: np.ndarray, yes: np.ndarray) -> np.ndarray:
    won = np.zeros(len(yes))
    for own, sign in ((yes, 1), (~yes, -1)):
        others, mine = np.sort(sign * risk[~own]), sign * risk[own]
        won[own] = (others.searchsorted(mine, "left") + others.searchsorted(mine, "right")) / 2
    return share_of_pairs(won[:, None], np.where(yes, (~yes).sum(), yes.sum())[:, None])


def _precise(risk: np.ndarray, yes: np.ndarray) -> np.ndarray:
    """Each positive's precision, and what a row does to the precision of those below it, which sums to nothing."""
    level = np.unique(-risk, return_inverse=True)[1]
    called, found = np.bincount(level).cumsum(), np.bincount(level, yes)
    precision = found.cumsum() / called
    gain, loss = ((x * found / called)[::-1].cumsum()[::-1][level] for x in (1, precision))
    return np.stack([yes * (precision[level] + gain) - loss, yes], 1)


def _rarest(flags: np.ndarray) -> float:
    """Half a place for one of the scarcer rows."""
    counts = np.minimum((flags > 0).sum(0), (flags == 0).sum(0))
    return float(np.linalg.norm(0.5 / counts[counts > 0]) / max(int(np.count_nonzero(counts)), 1))


def over_cells(value: RowTerms) -> RowTerms:
    """The mean over all flags that are known."""
    return of_risks(
        lambda risks, flags: np.stack(
            [(value(risks, flags) * (flags >= 0)).sum(1), (flags >= 0).sum(1)], 1
        )
    )


def _binned(risks: np.ndarray, flags: np.ndarray) -> np.ndarray:
    terms = np.zeros((len(flags), BINS + 1))
    bins = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], risks)
    np.add.at(
        terms, (np.arange(len(flags))[:, None], bins), (flags - risks.astype(float)) * (flags >= 0)
    )
    terms[:, -1] = (flags >= 0).sum(1)
    return terms


def _right_among(flag: int, threshold: float, risks: np.ndarray, flags: np.ndarray) -> np.ndarray:
    return np.hstack(
        [(flags == flag) & ((risks.astype(float) > threshold) == flag), flags == flag]
    ).astype(float)


def at_threshold(threshold: float) -> dict[str, Measure]:
    meanings = {
        "specificity": "the share of rows without the outcome that are not flagged",
        "sensitivity": "the share of rows with the outcome that are flagged",
    }
    return {
        name: Measure(
            name, meaning, of_risks(partial(_right_among, flag, threshold)), sign=0, step=one_row
        )
        for flag, (name, meaning) in enumerate(meanings.items())
    }


def youden(risk: np.ndarray, yes: np.ndarray) -> float | None:
    """The threshold with the greatest sensitivity plus specificity, midway between two risks."""
    levels, level = np.unique(risk.astype(float), return_inverse=True)
    if len(levels) < 2 or yes.all() or not yes.any():
        return None
    merit = np.bincount(level, np.where(yes, -1 / yes.sum(), 1 / (~yes).sum())).cumsum()[:-1]
    return float(levels[merit.argmax() :][:2].mean())


MEASURES = {
    "auroc": Measure(
        "AUROC",
        "the chance that a row with the outcome gets a higher risk than one of the same site without it; 0.5 is a coin"
        " toss and 1 is perfect",
        partial(_each, _ranked),
        merge="rows",
        step=_rarest,
    ),
    "auprc": Measure(
        "AUPRC",
        "the share of flagged rows that have the outcome, averaged over thresholds within each site; 1 is perfect",
        partial(_each, _precise),
        merge="rows",
        step=_rarest,
    ),
    "brier": Measure(
        "Brier score",
        "the mean squared gap between the predicted risk and what happened; 0 is perfect",
        over_cells(lambda risks, flags: (risks.astype(float) - flags) ** 2),
        sign=-1,
    ),
    "ece": Measure(
        "calibration error",
        "the mean gap between predicted and observed risk, in ten bands of risk",
        of_risks(_binned),
        lambda stat: (
            np.abs(stat[..., :-1]).sum(-1) / np.where(stat[..., -1], stat[..., -1], np.nan)
        ),
        sign=0,
    ),
    "observed_expected": Measure(
        "observed / expected",
        "the outcomes that happened over those that were predicted",
        of_risks(
            lambda risks, flags: np.stack(
                [(flags > 0).sum(1), (risks * (flags >= 0)).sum(1, float)], 1
            )
        ),
        sign=0,
    ),
}
