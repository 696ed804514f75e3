"""When two spellings are one name."""

import re
import unicodedata
from collections.abc import Sequence

OUR_PACKAGES = ("fedkin", "fedkin_actors", "fedkin_pipelines")
NUMBER = re.compile(r"[-+]?(\d{1,100}(\.\d*)?|\.\d+)(e[-+]?\d\d?)?", re.ASCII)
FLAGS = dict.fromkeys(("1", "yes", "true", "y"), 1) | dict.fromkeys(("0", "no", "false", "n"), 0)


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def fold(text: str) -> str:
    """What two spellings of one name have in common."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold().removesuffix(".")


def place_of(given: object, names: Sequence[str]) -> int | None:
    """Which of some labels a config means. YAML may have made `true` of `yes`."""
    if str(given) in names:  # Two labels may differ only in case.
        return names.index(str(given))
    key, keys = fold(str(given)), list(map(fold, names))
    if key not in keys and key in FLAGS and set(keys) <= FLAGS.keys():
        keys, key = [str(FLAGS[other]) for other in keys], str(FLAGS[key])
    return keys.index(key) if key in keys else None


def slug(text: str) -> str:
    """Safe as one part of a path."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:60] or "run"
