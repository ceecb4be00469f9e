"""What `anyshard serve` does before it listens. tests/server has the rest."""

import socket
import sys
from unittest import mock

import pytest

from tests.server.servers import save_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def no_serving():
    with mock.patch("anyshard.server.running.run"):
        yield


def test_a_port_that_is_taken_is_refused_before_the_model_loads(run, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = run("serve", folder, "--port", taken.getsockname()[1])
    assert status == 1 and "cannot listen on 127.0.0.1" in errors and "loading" not in errors


def test_an_empty_key_is_refused(run, folder, monkeypatch):
    assert "not empty" in run("serve", folder, "--api-key", "")[2]
    monkeypatch.setenv("ANYSHARD_API_KEY", "")
    assert "not empty" in run("serve", folder)[2]


def test_a_missing_package_is_named_with_the_way_to_install_it(run, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "uvicorn: run `pip install '.[serve]'`" in run("serve", folder)[2]


@pytest.mark.parametrize(
    ("address", "flags", "warns"), [("127.0.0.1", [], False), ("0.0.0.0", [], True), ("::", ["--api-key", "a"], False)]
)
def test_it_warns_if_other_hosts_need_no_key(run, folder, address, flags, warns):
    with mock.patch("anyshard.server.running.listen") as listen:
        listen().__enter__().getsockname.return_value = address, 8000
        status, _, errors = run("serve", folder, "--host", address, *flags)
    assert status == 0 and ("anyone who can reach" in errors) == warns
