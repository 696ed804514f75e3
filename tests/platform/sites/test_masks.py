"""The arithmetic of a secure sum."""

from fractions import Fraction

import numpy as np
import pytest

from fedkin.sites.local import masking
from fedkin.sites.local.masking import SiteKey
from fedkin.sites.protocol import sums
from fedkin.sites.protocol.refusal import SiteRefusal
from fedkin.sites.protocol.sums import Ready, Roster, VectorLayout


def masked(vectors, fewest=3, occasion_of=lambda site: "once"):
    keys = {site: SiteKey(site, bytes([place + 1]) * 32) for place, site in enumerate(vectors)}
    roster = Roster({site: Ready(key.public, sorted(vectors[site])) for site, key in keys.items()}, fewest)
    layout = VectorLayout(roster.terms())
    public = {site: key.public for site, key in keys.items()}
    return layout, {
        site: key.mask(layout.flatten(vectors[site]), layout, public, roster.context(occasion_of(site))).tobytes()
        for site, key in keys.items()
    }


def test_the_primitives_give_their_rfcs_vectors():
    alice = SiteKey("a", bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"))
    assert alice.public == "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    shared = alice._shared_with("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f")
    assert shared.hex() == "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
    derived = masking._derived(b"\x0b" * 22, bytes(range(13)), bytes(range(0xF0, 0xFA)))
    assert derived.hex() == "3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf"
    assert masking._stream(bytes(32), 1).tobytes().hex() == "76b8e0ada0f13d90"
    with pytest.raises(SiteRefusal, match="not valid"):
        alice._shared_with("00" * 32)  # a point of low order would give a known secret


def test_the_protocols_own_vector():
    keys = {site: SiteKey(site, bytes([place]) * 32) for place, site in enumerate("ABC", 1)}
    context = sums.context_of("00", [(site, f"{place:02x}" * 32) for place, site in enumerate("ABC", 1)])
    public = {site: key.public for site, key in keys.items()}
    expected = {
        "A": (1.5, "67f9a12e64f1f3ee 3932a2701e580ce5"),
        "B": (-2.25, "5825894be0779771 26812a1c78b1377c"),
        "C": (0.125, "3fe0d5851a9674a1 a04c337368f6bba2"),
    }
    answers = {}
    for site, (value, words) in expected.items():
        vector = sums.of_weights("x", np.array([value]))
        layout = VectorLayout(list(vector))
        answers[site] = keys[site].mask(layout.flatten(vector), layout, public, context)
        assert " ".join(f"{word:016x}" for word in answers[site]) == words
    assert layout.totals({site: words.tobytes() for site, words in answers.items()}).weights["x"] == [-0.625]


@pytest.mark.parametrize("sites", [3, 4, 17, 50])
def test_the_total_is_the_plain_sum_bit_for_bit(sites):
    random = np.random.default_rng(sites)
    weights = random.normal(size=(sites, 20)) * 10.0 ** random.integers(-9, 4, (sites, 20))
    statistics = [[site, -1e-30 * site, 3e38**2, random.normal()] for site in range(sites)]
    vectors = {
        f"site {site}": sums.of_weights("w", weights[site]) | sums.of_statistics("s", statistics[site])
        for site in range(sites)
    }
    layout, answers = masked(vectors)
    totals = layout.totals(answers)
    assert (totals.weights["w"] * 2**32 == np.rint(weights * 2**32).astype(np.int64).sum(0)).all()
    assert totals.statistics["s"] == [sum(map(Fraction, column)) for column in zip(*statistics)]


def test_masks_cancel_only_over_the_whole_roster_and_one_occasion():
    vectors = {site: sums.of_statistics("s", [1]) for site in "abcd"}
    layout, answers = masked(vectors)
    _, told_apart = masked(vectors, occasion_of=lambda site: str(site == "a"))
    for bad in ({site: answers[site] for site in "abc"}, told_apart):
        with pytest.raises(SiteRefusal, match="do not cancel"):
            layout.totals(bad)
    with pytest.raises(SiteRefusal, match="'a' is damaged"):
        layout.totals(answers | {"a": b"short"})


def test_a_term_of_fewer_than_three_sites_is_left_out():
    vectors = {site: sums.of_statistics("common", [1]) for site in "abc"}
    vectors["d"] = {}
    for site in "ab":
        vectors[site] |= sums.of_statistics("rare", [1])
    layout, answers = masked(vectors)
    assert layout.totals(answers).statistics == {"common": [3]}


@pytest.mark.parametrize("value", [2.0**24, -(2.0**24), np.nan, np.inf])
def test_a_weight_out_of_range_is_refused(value):
    with pytest.raises(SiteRefusal, match="too large"):
        sums.of_weights("w", np.array([0, value]))


def test_a_statistic_that_is_not_finite_is_refused():
    with pytest.raises(SiteRefusal, match="not finite"):
        sums.of_statistics("s", [np.nan])
