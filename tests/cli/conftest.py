import io
import sys

import pytest

from anyshard.cli import main


@pytest.fixture
def run(monkeypatch, capfd):
    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["anyshard", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    return call
