"""Sums over sites of which the server learns only the total, so that a small count at one site stays there.

Each site adds its own mask and takes off the next site's. Masks come from a secret that the sites share and the server
lacks. This is for statistics alone: models' updates travel in the clear.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from fedkin.sites.protocol.wire import SiteRefusal

BYTES, UNIT = 72, 1 << 256
"""Fixed point, with room for the squares of float32."""
MODULUS = 1 << 8 * BYTES
MaskedValues = dict[str, list[str]]


@dataclass(frozen=True)
class Masks:
    secret: bytes
    site: str
    occasion: str
    """The same at every site for one order, and different for any other."""

    def hide(
        self, name: str, roster: Sequence[str], values: Iterable[float | Fraction]
    ) -> MaskedValues:
        """Only the sum over all of `roster` means anything."""
        whole = [round(Fraction(value) * UNIT) for value in values]
        own, next_ = (
            hashlib.shake_256(
                self.secret + json.dumps([self.occasion, name, roster, site]).encode()
            ).digest(BYTES * len(whole))
            for site in (self.site, roster[(roster.index(self.site) + 1) % len(roster)])
        )
        places = (slice(start, start + BYTES) for start in range(0, len(own), BYTES))
        masked = (
            x + int.from_bytes(own[at]) - int.from_bytes(next_[at]) for x, at in zip(whole, places)
        )
        return {name: [f"{value % MODULUS:0{2 * BYTES}x}" for value in masked]}


def total(name: str, answers: Iterable[MaskedValues]) -> list[Fraction] | None:
    """Over the answers of a whole roster; None unless each has it."""
    parts = [answer.get(name) for answer in answers]
    if not parts or None in parts:
        return None
    try:
        sums = [sum(int(text, 16) for text in column) for column in zip(*parts, strict=True)]
    except ValueError as error:
        raise SiteRefusal("The sites' sums are damaged.") from error
    signed = [(value + MODULUS // 2) % MODULUS - MODULUS // 2 for value in sums]
    if any(abs(value) > MODULUS >> 32 for value in signed):  # masks that do not cancel leave noise
        raise SiteRefusal(
            "The sites' masks do not cancel. Their folders must all come from one `fedkin sites init`."
        )
    return [Fraction(value, UNIT) for value in signed]
