"""The search for sentinels: numbers such as -999 that stand for a missing value."""

import re
from collections.abc import Iterator

import numpy as np

CODE = re.compile(r"-(1|7|8|9|100)|-?(9+[789]|77+|88+)(\.9+)?")
"""The numbers that are customary as such codes."""
CLASS_CODE = re.compile(f"9|{CODE.pattern}")
NEIGHBOURS = 10
"""How far the real values lie from each other is judged by so many that are nearest the code."""
FAR = 8
"""A code lies so many times further from the real values than those lie from each other."""
FAR_FOR_CLASSES = 3


def among(values: np.ndarray) -> str | None:
    """Return a customary code that lies apart from a measurement's other values, if any does."""
    extremes = (np.fmin.reduce(values), np.fmax.reduce(values))
    if not any(CODE.fullmatch(_spelled(extreme)) for extreme in extremes):
        return None  # This spares most columns the sort.
    for code in _outlying(np.unique(values[~np.isnan(values)]), CODE, FAR):
        is_unmistakable = code >= 997 or code <= -97
        # A single 99 may well be a true value.
        if is_unmistakable or np.count_nonzero(values == code) > 1:
            return _spelled(code)
    return None


def among_classes(classes: np.ndarray) -> str | None:
    """Return such a code among the numbers that name classes, if there is one."""
    classes = np.unique(classes)
    # A lone negative class is suspect, but -1 and 1 are no and yes, and -1, 0 and 1 are a scale.
    if len(classes) > 3 and classes[0] < 0 <= classes[1] and CODE.fullmatch(_spelled(classes[0])):
        return _spelled(classes[0])
    return next(map(_spelled, _outlying(classes, CLASS_CODE, FAR_FOR_CLASSES)), None)


def _spelled(value: float) -> str:
    return np.format_float_positional(value, precision=3, trim="-")


def _outlying(distinct: np.ndarray, codes: re.Pattern[str], far: float) -> Iterator[float]:
    """Yield each code among sorted values that has only codes beyond it, and a gap before it."""
    for from_end in (distinct, distinct[::-1]):
        for place, value in enumerate(from_end[:-2]):
            if not codes.fullmatch(_spelled(value)):
                break
            neighbours = from_end[place + 1 : place + 1 + NEIGHBOURS]
            usual_gap = np.median(np.abs(np.diff(neighbours)))
            if abs(value - neighbours[0]) > far * usual_gap:
                yield float(value)
