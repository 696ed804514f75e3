"""Settings are dataclass fields that carry their own meaning and bounds."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Literal

When = Mapping[str, Sequence[Any]]
"""A case in which an option has an effect: the values that some other fields must have."""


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
    """Declare a hyperparameter, as a field of a method's dataclass.

    The checks of a config, `fedkin methods`, the config reference and MLflow's parameters all come
    from this declaration:

        mu: float = option(0.01, "The strength of the proximal term (μ).", least=0)

    Args:
        default: The value that is used unless the config gives one.
        meaning: A sentence that tells users what the option does.
        least: The smallest value that is allowed.
        above: A bound that the value must exceed.
        most: The largest value that is allowed.
        below: A bound that the value must stay under.
        names: Says that the value names a model, layers of the model or a round, so that it is
            checked before training.
        tune: The values that `tune: auto` tries.
        when: The values that other fields must have for this option to have an effect, such as
            `{"optimizer": ["sgd"]}`; or a list of such cases.

    Returns:
        A dataclass field.
    """
    cases = (when,) if isinstance(when, Mapping) else tuple(when)
    metadata = {
        "meaning": meaning,
        "least": least,
        "above": above,
        "most": most,
        "below": below,
        "names": names,
        "tune": tuple(tune),
        "when": cases,
    }
    return field(default=default, metadata=metadata)
