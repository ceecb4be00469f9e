import pytest

from tests.cli.conftest import run

__all__ = ["run"]


@pytest.fixture
def small_slabs(monkeypatch):
    """Even a tiny matrix is then read in several slabs, on several threads."""
    monkeypatch.setattr("anyshard.models.io.reader._SLAB_WEIGHTS", 1)
