"""Names of sites, columns and values, as messages show them."""

from collections.abc import Collection


def listed(names: Collection[str]) -> str:
    """Return some names in order, quoted and separated by commas."""
    return ", ".join(map(repr, sorted(names)))
