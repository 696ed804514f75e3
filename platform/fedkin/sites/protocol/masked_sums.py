"""Sums over sites of which the server learns only the total, so that small counts stay hidden.

Each site adds its own mask and takes off the next site's. Masks come from a secret that the sites
share and the server lacks. This is for statistics alone: models' updates travel in the clear.

The preprocessing, the scores and the verdict's evidence all use `MaskedSum`. Both ends name the
same one: each site masks its values with it, and the coordinator takes its total.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from fedkin.sites.protocol.refusal import SiteRefusal

# Values are in fixed point, with room for the squares of float32.
BYTES = 72
UNIT = 1 << 256
MODULUS = 1 << 8 * BYTES
LARGEST_TOTAL = MODULUS >> 32
"""Masks that do not cancel leave noise, which is nearly always larger than this."""

MaskedValues = dict[str, list[str]]
"""One site's masked values in hexadecimal, by the name of their sum."""


@dataclass(frozen=True)
class Masks:
    """One site's source of masks for one order."""

    secret: bytes
    site: str
    occasion: str
    """It is the same at every site for one order, and different for any other order."""


@dataclass(frozen=True)
class MaskedSum:
    """A request for the sum of one vector over some sites."""

    name: str
    roster: Sequence[str]
    """The sites, in an order on which all agree. Only the sum over all of them means anything."""

    def mask(self, masks: Masks, values: Iterable[float | Fraction]) -> MaskedValues:
        """Return one site's values under their masks, as they go into its reply."""
        fixed_point = [round(Fraction(value) * UNIT) for value in values]
        next_site = self.roster[(self.roster.index(masks.site) + 1) % len(self.roster)]
        added = self._masks_of(masks.site, masks, len(fixed_point))
        removed = self._masks_of(next_site, masks, len(fixed_point))
        masked = [
            (value + plus - minus) % MODULUS
            for value, plus, minus in zip(fixed_point, added, removed)
        ]
        return {self.name: [f"{value:0{2 * BYTES}x}" for value in masked]}

    def total(self, replies: Mapping[str, MaskedValues]) -> list[Fraction] | None:
        """Add up the sites' masked values, given by site. Return None unless all have given theirs.

        Raises:
            SiteRefusal: If the values are damaged, or their masks do not cancel.
        """
        has_all = all(self.name in replies.get(site, {}) for site in self.roster)
        if not self.roster or not has_all:
            return None
        vectors = [replies[site][self.name] for site in self.roster]
        try:
            sums = [sum(int(text, 16) for text in texts) for texts in zip(*vectors, strict=True)]
        except ValueError as error:
            raise SiteRefusal("The sites' sums are damaged.") from error
        signed = [(value + MODULUS // 2) % MODULUS - MODULUS // 2 for value in sums]
        if any(abs(value) > LARGEST_TOTAL for value in signed):
            raise SiteRefusal(
                "The sites' masks do not cancel. Their folders must all come from one"
                " `fedkin sites init`."
            )
        return [Fraction(value, UNIT) for value in signed]

    def _masks_of(self, site: str, masks: Masks, count: int) -> list[int]:
        label = json.dumps([masks.occasion, self.name, self.roster, site]).encode()
        stream = hashlib.shake_256(masks.secret + label).digest(BYTES * count)
        starts = range(0, len(stream), BYTES)
        return [int.from_bytes(stream[start : start + BYTES]) for start in starts]
