"""The version of each kind of file. Every earlier version of a kind keeps opening; tests/formats holds samples."""

from typing import NamedTuple

from fedkin.core.errors import InputError


class Format(NamedTuple):
    version: int

    def check(self, found: object, what: str) -> None:
        if found not in range(1, self.version + 1):
            raise InputError(
                f"{what} has format {found!r}, and this fedkin reads format {self.version}. Upgrade fedkin."
            )


PACK = Format(1)
CHECKPOINT = Format(1)
EXPORT = Format(2)
"""2 added the task; dates, units, limits and unused columns in the preprocessing; and more of how files are read."""
RESULTS = Format(1)
PREDICTORS = Format(2)
"""2 holds what export format 2 needs."""
VERDICT = Format(1)
TRACKING = Format(1)
SCHEDULE = Format(1)
RECEIPT = Format(1)
SEAL = Format(1)
"""Of the record of a cache's entry."""
WIRE = Format(1)
"""Of the messages between a driver and real sites."""
KIT = Format(1)
POLICY = Format(1)
AUDIT = Format(1)
BUDGET = Format(1)
EVIDENCE = Format(1)
