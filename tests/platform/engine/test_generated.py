"""A seeded sample of benchmarks/generated.py."""

import pytest

import grammar
from grids import EVERY, quick_for
from trials import trial

AWKWARD = {*grammar.HABITS, *grammar.VECTOR_HABITS, *grammar.IMAGE_HABITS, *grammar.SERIES_HABITS}
AWKWARD |= {"bounded embedding", "sharpness", "by length", "skipping"}


@pytest.mark.parametrize("seed", quick_for(range(80 if EVERY else 40), range(10)))
def test_the_default_engine_agrees_with_the_eager_one(seed):
    found = trial(seed)
    assert found.disagreement is None, found
    assert not any("plain PyTorch" in notice for notice in found.notices), f"Only verification saved it: {found}"
    if found.engine == "refused":
        assert "at least 2 layers" in found.notices[0]
    elif AWKWARD.isdisjoint([*found.parts, found.method]):
        assert found.engine == "stacked", found
        assert not any("eager" in notice for notice in found.notices), found
