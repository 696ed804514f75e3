"""A seeded minute of benchmarks/generated.py."""

import pytest

from trials import trial


@pytest.mark.parametrize("seed", range(80))
def test_the_default_engine_agrees_with_the_eager_one(seed):
    found = trial(seed)
    assert found.disagreement is None, found
    assert not any("plain PyTorch" in notice for notice in found.notices), f"Only verification saved it: {found}"
