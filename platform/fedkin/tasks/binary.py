"""The measures of yes-or-no outcomes, which two-class and multilabel tasks share.

Here the labels are *flags*, [rows, outcomes]: 1 for yes, 0 for no and -1 for unknown. Predictions
hold the risk of each outcome, and then the log odds of each. A confident model's risks all round
to 1, so rows are ranked by their log odds. Predictions that hold only risks are ranked by those.
"""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fedkin.tasks.measure import Measure, RowTerms, one_row, share_of_pairs

if TYPE_CHECKING:
    from torch import Tensor

CALIBRATION_BINS = 10
WIDEST_MARGIN = 500.0
"""Logits beyond this are drawn in, since their exponential would soon round to 0."""


def bounded(logits: "Tensor") -> "Tensor":
    """Return the logits as doubles in the same order, with the extreme ones drawn in."""
    logits = logits.double()
    within = logits.clamp(-WIDEST_MARGIN, WIDEST_MARGIN)
    return within + logits.sign() * (logits - within).abs().log1p()


def with_log_odds(yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    """Build predictions, [rows, 2 * outcomes], from the probabilities of yes and of no.

    Both are needed because only the smaller of the two still has all its digits.
    """
    return np.hstack([yes, _finite_log(yes) - _finite_log(no)])


def _finite_log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.astype(float).clip(np.finfo(float).tiny))


def of_risks(terms: RowTerms) -> RowTerms:
    """Adapt a function of risks and flags to predictions that may hold log odds too."""
    return lambda predictions, flags: terms(predictions[:, : flags.shape[1]], flags)


def over_cells(value: RowTerms) -> RowTerms:
    """Return the terms of the mean of `value(risks, flags)` over all flags that are known."""

    def terms(risks: np.ndarray, flags: np.ndarray) -> np.ndarray:
        known = flags >= 0
        return np.stack([(value(risks, flags) * known).sum(1), known.sum(1)], 1)

    return of_risks(terms)


def rankings(predictions: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Return the columns by which rows are ranked, [rows, outcomes]."""
    return predictions[:, -flags.shape[1] :]


def _for_each_outcome(
    outcome_terms: RowTerms, predictions: np.ndarray, flags: np.ndarray
) -> np.ndarray:
    """Return the terms of a ranking measure's mean over the outcomes that have a yes and a no."""
    terms = np.zeros((len(flags), 2, flags.shape[1]))
    for outcome, (risk, flag) in enumerate(zip(rankings(predictions, flags).T, flags.T)):
        known = flag >= 0
        yes = flag[known] > 0
        if 0 < np.count_nonzero(yes) < len(yes):
            terms[known, :, outcome] = outcome_terms(risk[known], yes)
    return terms.reshape(len(flags), -1)


def _auroc_terms(risk: np.ndarray, yes: np.ndarray) -> np.ndarray:
    """Count the rows of the other side that each row is rightly ranked against. A tie is half."""
    won = np.zeros(len(yes))
    for side, sign in ((yes, 1), (~yes, -1)):
        scores = sign * risk[side]
        others = np.sort(sign * risk[~side])
        won[side] = (others.searchsorted(scores, "left") + others.searchsorted(scores, "right")) / 2
    pairs = np.where(yes, (~yes).sum(), yes.sum())
    return share_of_pairs(won[:, None], pairs[:, None])


def _auprc_terms(risk: np.ndarray, yes: np.ndarray) -> np.ndarray:
    """Give each positive row its precision, and each row its effect on those ranked below it.

    The effects sum to nothing. They are there so that a row's influence comes out right.
    """
    level = np.unique(-risk, return_inverse=True)[1]
    flagged = np.bincount(level).cumsum()
    positives = np.bincount(level, yes)
    precision = positives.cumsum() / flagged
    gain = _sums_to_end(positives / flagged)[level]
    loss = _sums_to_end(precision * positives / flagged)[level]
    return np.stack([yes * (precision[level] + gain) - loss, yes], 1)


def _sums_to_end(values: np.ndarray) -> np.ndarray:
    return values[::-1].cumsum()[::-1]


def _ranking_step(flags: np.ndarray) -> float:
    """Return how far a ranking measure moves when a row of the scarcer side is half displaced."""
    counts = np.minimum((flags > 0).sum(0), (flags == 0).sum(0))
    outcomes = max(int(np.count_nonzero(counts)), 1)
    return float(np.linalg.norm(0.5 / counts[counts > 0]) / outcomes)


def _squared_errors(risks: np.ndarray, flags: np.ndarray) -> np.ndarray:
    return (risks.astype(float) - flags) ** 2


def _calibration_terms(risks: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Sum the gaps between flag and risk in each bin of risk, and then count the known flags."""
    known = flags >= 0
    rows = np.arange(len(flags))[:, None]
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], risks)
    terms = np.zeros((len(flags), CALIBRATION_BINS + 1))
    np.add.at(terms, (rows, bins), (flags - risks.astype(float)) * known)
    terms[:, -1] = known.sum(1)
    return terms


def _calibration_error(stat: np.ndarray) -> np.ndarray:
    count = stat[..., -1]
    return np.abs(stat[..., :-1]).sum(-1) / np.where(count, count, np.nan)


def _observed_expected_terms(risks: np.ndarray, flags: np.ndarray) -> np.ndarray:
    observed = (flags > 0).sum(1)
    expected = (risks * (flags >= 0)).sum(1, float)
    return np.stack([observed, expected], 1)


def _recall_terms(flag: int, threshold: float, risks: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Return the terms of the share of rows with one flag that the threshold calls right."""
    has_flag = flags == flag
    is_called = (risks.astype(float) > threshold) == flag
    return np.hstack([has_flag & is_called, has_flag]).astype(float)


def at_threshold(threshold: float) -> dict[str, Measure]:
    """Return specificity and sensitivity, with rows flagged if their risk is above a threshold."""

    def recall(name: str, meaning: str, flag: int) -> Measure:
        terms = of_risks(partial(_recall_terms, flag, threshold))
        return Measure(name, meaning, terms, sign=0, step=one_row)

    return {
        "specificity": recall(
            "specificity", "the share of rows without the outcome that are not flagged", flag=0
        ),
        "sensitivity": recall(
            "sensitivity", "the share of rows with the outcome that are flagged", flag=1
        ),
    }


def youden(risk: np.ndarray, yes: np.ndarray) -> float | None:
    """Find the threshold with the greatest sum of sensitivity and specificity.

    Args:
        risk: Each row's risk, [rows].
        yes: Whether each row has the outcome, [rows].

    Returns:
        A value midway between two risks, or None if all risks or all outcomes are the same.
    """
    levels, level = np.unique(risk.astype(float), return_inverse=True)
    if len(levels) < 2 or yes.all() or not yes.any():
        return None
    gain_if_unflagged = np.where(yes, -1 / yes.sum(), 1 / (~yes).sum())
    best = np.bincount(level, gain_if_unflagged).cumsum()[:-1].argmax()
    return float(levels[best : best + 2].mean())


MEASURES = {
    "auroc": Measure(
        "AUROC",
        "the chance that a row with the outcome gets a higher risk than one of the same site"
        " without it; 0.5 is a coin toss and 1 is perfect",
        partial(_for_each_outcome, _auroc_terms),
        merge="rows",
        step=_ranking_step,
    ),
    "auprc": Measure(
        "AUPRC",
        "the share of flagged rows that have the outcome, averaged over thresholds within each"
        " site; 1 is perfect",
        partial(_for_each_outcome, _auprc_terms),
        merge="rows",
        step=_ranking_step,
    ),
    "brier": Measure(
        "Brier score",
        "the mean squared gap between the predicted risk and what happened; 0 is perfect",
        over_cells(_squared_errors),
        sign=-1,
    ),
    "ece": Measure(
        "calibration error",
        "the mean gap between predicted and observed risk, in ten bands of risk",
        of_risks(_calibration_terms),
        _calibration_error,
        sign=0,
    ),
    "observed_expected": Measure(
        "observed / expected",
        "the outcomes that happened over those that were predicted",
        of_risks(_observed_expected_terms),
        sign=0,
    ),
}
