import pytest

from .toys import Toy


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    made = Toy(tmp_path)
    yield made
    made.engine.announce()
    made.engine.revert()
