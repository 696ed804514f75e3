"""Settings are dataclass fields that carry their own meaning and bounds."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Literal

When = Mapping[str, Sequence[Any]]


def option(
    default: Any,
    meaning: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    names: Literal["model", "layers", "round"] | None = None,
    tune: Sequence[Any] = (),
    when: When | Sequence[When] = (),
) -> Any:
    """A dataclass field from which validation, `fedkin methods`, the config reference and MLflow's parameters come.

    `names` says that the value names a model, layers of the model or a round, so that it is checked before training.
    `tune` has the values that `tune: auto` tries. `when` has the values of other fields under which it has an effect,
    or a list of such cases.
    """
    about = {
        "meaning": meaning,
        "least": least,
        "above": above,
        "most": most,
        "below": below,
        "names": names,
    }
    cases = (when,) if isinstance(when, Mapping) else tuple(when)
    return field(default=default, metadata=about | {"tune": tuple(tune), "when": cases})
