"""Ranks methods across several federations or clients, with Friedman's test."""

from typing import NamedTuple

import numpy as np
import scipy

from fedkin_pipelines.verdict.comparison import Comparison


class Ranking(NamedTuple):
    """The methods' mean ranks over federations, and Friedman's test where it applies."""

    ranks: list[tuple[str, float]]
    """Each contender's label and mean rank, with the best first."""
    statistic: float | None
    p_value: float | None


def rank_across(comparisons: list[Comparison]) -> Ranking | None:
    """Rank the contenders that all federations have, or return None without two of each."""
    if len(comparisons) < 2:
        return None
    blocks = [
        {contender.label: comparison.test_merit(contender) for contender in comparison.scored}
        for comparison in comparisons
    ]
    labels = [label for label in blocks[0] if all(label in block for block in blocks)]
    if len(labels) < 2:
        return None
    merits = np.array([[block[label] for label in labels] for block in blocks])
    ranks, statistic, p_value = mean_ranks(merits)
    best_first = sorted(zip(labels, ranks.tolist()), key=lambda pair: pair[1])
    return Ranking(best_first, statistic, p_value)


def mean_ranks(blocks: np.ndarray) -> tuple[np.ndarray, float | None, float | None]:
    """Rank the methods within each block, and test whether their mean ranks differ.

    Args:
        blocks: Scores, [blocks, methods], of which higher is better.

    Returns:
        Each method's mean rank, where 1 is best, and Friedman's χ² and its p-value. The last two
        are None unless there are three methods, two blocks, and some scores that differ.
    """
    ranks = scipy.stats.rankdata(-blocks, axis=1).mean(0)
    block_count, method_count = blocks.shape
    if method_count < 3 or block_count < 2 or not np.ptp(blocks, axis=1).any():
        return ranks, None, None
    test = scipy.stats.friedmanchisquare(*blocks.T)
    return ranks, float(test.statistic), float(test.pvalue)
