import pytest

from tests.cli.conftest import run

__all__ = ["run"]


@pytest.fixture
def small_slabs(monkeypatch):
    """Even a tiny matrix is then read a panel at a time, on several threads."""
    monkeypatch.setattr("anyshard.convert.formats.reader._SLAB_WEIGHTS", 256)
