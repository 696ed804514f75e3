"""A short, seeded run of what `benchmarks/fuzz.py` does."""

import random

import pytest

import mutations
from fedkin.sites.protocol.refusal import Declined
from fedkin_pipelines.config.sections import Config
from fedkin_pipelines.site_agent import rules
from fedkin_pipelines.site_agent.policy import Policy


@pytest.mark.full
def test_damaged_orders_and_answers_are_refused(monkeypatch):
    readers = mutations.Readers(monkeypatch)
    choose = random.Random(0).randrange
    for _ in range(300):
        readers.at_site(choose)
        readers.one_answer(choose)
    assert sum(x["outcome"] == "refused" for x in readers.sites.audit("north")) > 150


@pytest.mark.parametrize("name", ["", "of-a-package-that-is-missing"])
def test_a_site_names_a_method_that_it_lacks(name):
    with pytest.raises(Declined, match=f"it has no method '{name}' installed"):
        rules.check_config(Policy(), Config(method=name), 3)
