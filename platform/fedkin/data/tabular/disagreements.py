"""A comparison of sites, for columns in which they seem to use different units or codes."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedkin.data.tabular.columns import Column

MOST_SITES = 200
MOST_ROWS = 2000
"""So many of a site's rows are compared, at most."""
FEWEST_ROWS = 10
MOST_CODES = 6
"""A column of numbers with no more different values than this is taken to hold codes."""
MOST_CATEGORIES = 50
NORMAL_QUARTILES = np.array([-0.674, 0, 0.674])
SiteSamples = dict[str, np.ndarray]
"""A sample of one column's known values at each site, by the site's name."""


def find_disagreements(
    columns: Sequence[Column], clients: np.ndarray, names: Sequence[str]
) -> Iterator[str]:
    """Yield at most one notice for each column, from a sample of the largest clients' rows.

    Args:
        columns: The columns of all clients' rows.
        clients: The number of each row's client.
        names: The clients' names.
    """
    sampled_rows = _sampled_rows(clients, names)
    for column in columns:
        if column.field.kind in ("text", "date"):
            continue
        samples = _samples(column, sampled_rows)
        describes_the_site = all(np.ptp(values) == 0 for values in samples.values())
        if len(samples) < 2 or describes_the_site:
            continue
        different = len(np.unique(np.concatenate([values[:200] for values in samples.values()])))
        if column.field.numeric and different > MOST_CODES:
            disagreement = _other_scale(column, samples)
        elif different <= MOST_CATEGORIES:
            disagreement = _other_codes(column, samples)
        else:
            continue
        if disagreement:
            yield f"The sites disagree in column {column.name!r}: {disagreement}"


def _sampled_rows(clients: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return evenly spaced row numbers for each of the largest clients, the largest first."""
    sizes = np.bincount(clients)
    ends = sizes.cumsum()
    by_client = clients.astype(np.min_scalar_type(len(names))).argsort(kind="stable")
    rows = {}
    for client in (-sizes).argsort(kind="stable")[:MOST_SITES]:
        size = sizes[client]
        if size >= FEWEST_ROWS:
            step = -(-size // MOST_ROWS)
            rows[names[client]] = by_client[ends[client] - size : ends[client] : step]
    return rows


def _samples(column: Column, sampled_rows: dict[str, np.ndarray]) -> SiteSamples:
    samples = {}
    for site, rows in sampled_rows.items():
        sample = column[rows]
        values = sample.values[sample.known]
        if len(values) >= FEWEST_ROWS:
            samples[site] = values
    return samples


def _other_scale(column: Column, samples: SiteSamples) -> str | None:
    """Describe a site whose values are on another scale than those of the most central site."""
    quartiles = {
        site: np.sort(values)[len(values) * np.arange(1, 4) // 4]
        for site, values in samples.items()
    }
    medians = {site: three[1] for site, three in quartiles.items()}
    usual = min(medians, key=lambda site: sum(abs(medians[site] - x) for x in medians.values()))
    for site in samples:
        if _lie_apart(quartiles[site], quartiles[usual]):
            return (
                f"its median is {column.show(medians[site])} at {site!r} and"
                f" {column.show(medians[usual])} at {usual!r}. If the units differ, convert a"
                " site's file. If a value stands for missing, data.recode makes it null."
            )
    return None


def _lie_apart(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two middle halves do not meet, and one median is twice the other or more."""
    low, high = sorted([first, second], key=lambda quartiles: quartiles[1])
    small, large = sorted([abs(low[1]), abs(high[1])])
    return bool(low[2] < high[0] and large >= 2 * small and large >= np.ptp(low) + np.ptp(high))


def compare_with_others(values: np.ndarray, mean: float, deviation: float) -> int:
    """Say whether one site's values seem to have other units or codes than the other sites'.

    A real site sees no other site's values, so it goes by their mean and their deviation.

    Returns:
        1 if its values lie far above the others', -1 if far below, and otherwise 0.
    """
    if len(values) < FEWEST_ROWS:
        return 0
    direction = 1 if values.mean() > mean else -1
    if 1 < len(np.unique(values)) <= MOST_CODES:
        beyond_own_codes = max(mean - values.max(), values.min() - mean)
        return direction if beyond_own_codes > deviation / 4 else 0

    own = np.quantile(values, [0.25, 0.5, 0.75])
    others = mean + deviation * NORMAL_QUARTILES
    # Where the others disagree among themselves, their deviation is too wide for `_lie_apart`.
    is_dwarfed = 0 < 4 * own[2] < mean and 0 < 4 * values.std() < deviation and own[2] < others[0]
    if direction > 0 and deviation > 2 * values.std() > 0:
        return 0  # Smaller units at another site have pulled the others' mean down.
    return direction if is_dwarfed or _lie_apart(own, others) else 0


def _other_codes(column: Column, samples: SiteSamples) -> str | None:
    """Describe two sites of which each often has a value that the other never has."""
    (largest, usual), *others = samples.items()
    for site, values in others:
        only_here = _exclusive_values(column, values, usual)
        if not only_here:
            continue
        only_there = _exclusive_values(column, usual, values)
        if only_there:
            return (
                f"{site!r} has {only_here} and never {only_there}, and {largest!r} the reverse."
                " If they are spellings of the same things, set"
                f" data.recode: {{{column.name}: {{old: new}}}}."
            )
    return None


def _exclusive_values(column: Column, here: np.ndarray, there: np.ndarray) -> str:
    """List the values that are so common here that their absence there is no accident."""
    values, counts = np.unique(here[~np.isin(here, there)], return_counts=True)
    chance_of_absence = (1 - counts / len(here)) ** len(there)
    is_telling = (counts >= 3) & (chance_of_absence < 0.01)
    return ", ".join(map(column.show, values[is_telling][:5]))
