"""Decides when two spellings are one name."""

import re
import unicodedata
from collections.abc import Sequence

OUR_PACKAGES = ("fedkin", "fedkin_actors", "fedkin_pipelines")
NUMBER = re.compile(r"[-+]?(\d{1,100}(\.\d*)?|\.\d+)(e[-+]?\d\d?)?", re.ASCII)
FLAGS = dict.fromkeys(("1", "yes", "true", "y"), 1) | dict.fromkeys(("0", "no", "false", "n"), 0)
"""The spellings of yes and no, with the number that each stands for."""


def tidy(text: str) -> str:
    """Return a text in one Unicode form, with single spaces and no zero-width ones."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def fold(text: str) -> str:
    """Return what all spellings of one name have in common, whatever their case and spacing."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold().removesuffix(".")


def place_of(label: object, names: Sequence[str]) -> int | None:
    """Return the position among `names` of the label that a config means, or None."""
    if str(label) in names:  # two labels may differ only in case
        return names.index(str(label))
    key = fold(str(label))
    keys = [fold(name) for name in names]
    if key not in keys and key in FLAGS and set(keys) <= FLAGS.keys():
        # YAML may have made `true` of `yes`.
        key = str(FLAGS[key])
        keys = [str(FLAGS[other]) for other in keys]
    return keys.index(key) if key in keys else None


def slug(text: str) -> str:
    """Return a form of a text that is safe as one part of a path."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:60] or "run"
