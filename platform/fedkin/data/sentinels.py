"""Numbers such as -999 that stand for a missing value."""

import re
from collections.abc import Iterator

import numpy as np

CODE = re.compile(r"-(1|7|8|9|100)|-?(9+[789]|77+|88+)(\.9+)?")
NEIGHBOURS = 10
FAR = 8
"""A code lies so many times further from the real values than those lie from each other."""
FAR_FOR_CLASSES = 3


def among(values: np.ndarray) -> str | None:
    """A customary code for missing that lies apart from the other values of a measurement, if there is one."""
    ends = np.fmin.reduce(values), np.fmax.reduce(values)
    if not any(CODE.fullmatch(_spelled(end)) for end in ends):  # This spares most columns the sort.
        return None
    for code in _outlying(np.unique(values[~np.isnan(values)]), CODE, FAR):
        is_unmistakable = code >= 997 or code <= -97
        if (
            is_unmistakable or np.count_nonzero(values == code) > 1
        ):  # One 99 may well be a true value.
            return _spelled(code)
    return None


def among_classes(classes: np.ndarray) -> str | None:
    """Likewise for the numbers of classes. -1 and 1 are no and yes, and -1, 0 and 1 are a scale."""
    classes = np.unique(classes)
    if len(classes) > 3 and classes[0] < 0 <= classes[1] and CODE.fullmatch(_spelled(classes[0])):
        return _spelled(classes[0])
    codes = re.compile(f"9|{CODE.pattern}")
    return next(map(_spelled, _outlying(classes, codes, FAR_FOR_CLASSES)), None)


def _spelled(value: float) -> str:
    return np.format_float_positional(value, precision=3, trim="-")


def _outlying(distinct: np.ndarray, codes: re.Pattern[str], far: float) -> Iterator[float]:
    """The codes at either end of some sorted values beyond which there are only other codes, and before them a gap."""
    for ordered in (distinct, distinct[::-1]):
        for place, value in enumerate(ordered[:-2]):
            if not codes.fullmatch(_spelled(value)):
                break
            inner = ordered[place + 1 : place + 1 + NEIGHBOURS]
            if abs(value - inner[0]) > far * np.median(np.abs(np.diff(inner))):
                yield float(value)
