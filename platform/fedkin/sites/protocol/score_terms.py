"""The names of the terms in the secure sum of one scoring."""

from fedkin.data.population import Part

HELD_OUT: tuple[Part, ...] = ("test", "validation")
CLASSES = "classes"
"""Each class's hits and rows."""


def of_measure(part: Part, measure: str) -> str:
    """Name a measure's statistics on one part, for the clients' own predictors."""
    return f"{part} {measure}"


def of_shared_model(measure: str) -> str:
    """Name a measure's statistics on the test rows, for the shared model."""
    return f"shared {measure}"
