import io
import sys
import tempfile
from contextlib import ExitStack

import pytest

from anyshard.cli import main


@pytest.fixture
def run(monkeypatch, capfd):
    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["anyshard", *map(str, arguments)])
        source = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        source.write(stdin)
        source.seek(0)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(source)))
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    with ExitStack() as stack:
        yield call
