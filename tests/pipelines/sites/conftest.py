import pytest

import consortium


@pytest.fixture
def clinics(monkeypatch):
    return consortium.Consortium(monkeypatch, consortium.parted(consortium.patients(), "clinic"))
