"""Names of sites, columns and values: their order, and how messages show them."""

from collections.abc import Collection

from fedkin.core.names import NUMBER, fold
from fedkin.data.tabular.cells import STRAIGHT


def listed(names: Collection[str]) -> str:
    """Return some names in order, quoted and separated by commas."""
    return ", ".join(map(repr, sorted(names)))


def sorted_as_values(names: Collection[str]) -> list[str]:
    """Sort names as the values of a column are sorted: by number, if all of them are numbers."""
    are_numbers = all(NUMBER.fullmatch(fold(name)) for name in names)

    def key(name: str) -> tuple[float, str, str]:
        folded = fold(name)
        number = float(folded) if are_numbers else 0
        return number, folded.translate(STRAIGHT), name

    return sorted(names, key=key)
