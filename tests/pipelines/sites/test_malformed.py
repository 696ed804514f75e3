"""A short, seeded run of what `benchmarks/fuzz.py` does."""

import random

import pytest

import mutations


@pytest.mark.full
def test_damaged_orders_and_answers_are_refused(monkeypatch):
    readers = mutations.Readers(monkeypatch)
    choose = random.Random(0).randrange
    for _ in range(300):
        readers.at_site(choose)
        readers.one_answer(choose)
    assert sum(x["outcome"] == "refused" for x in readers.sites.audit("north")) > 150
