"""Settings are dataclass fields that carry their own meaning and bounds."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Literal


def option(
    default: Any,
    meaning: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    names: Literal["model", "layers"] | None = None,
    tune: Sequence[Any] = (),
    when: Mapping[str, Sequence[Any]] | None = None,
) -> Any:
    """A dataclass field from which validation, `fedkin methods`, the config reference and MLflow's parameters come.

    `names` says that the value names a model, or layers of the model, so that it is checked before training.
    `tune` has the values that `tune: auto` tries. `when` has the values of other fields under which it has an effect.
    """
    about = {"meaning": meaning, "least": least, "above": above, "most": most, "below": below, "names": names}
    return field(default=default, metadata=about | {"tune": tuple(tune), "when": when or {}})
