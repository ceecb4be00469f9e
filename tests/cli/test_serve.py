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
    with mock.patch("anyshard.server.listening.run"):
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
    ("address", "flags", "is_made"),
    [
        ("127.0.0.1", [], False),
        ("0.0.0.0", [], True),
        ("0.0.0.0", ["--no-api-key"], False),
        ("::", ["--api-key", "a"], False),
    ],
)
def test_a_key_is_made_if_other_hosts_would_need_none(run, folder, address, flags, is_made):
    with mock.patch("anyshard.server.listening.listen") as listen, mock.patch("anyshard.server.app.create_app") as app:
        listen().__enter__().getsockname.return_value = address, 8000
        status, _, errors = run("serve", folder, "--host", address, *flags)
    key = app.call_args.args[1].api_key
    assert status == 0 and (f"API key: {key}\n" in errors) == is_made
    assert len(key) > 20 if is_made else key == ("a" if "a" in flags else None)


def test_reuse_can_be_switched_off(run, folder):
    with mock.patch("anyshard.engine.client.Client", side_effect=ValueError) as client:
        run("serve", folder, "--port", 0, "--no-prefix-reuse")
    assert not client.call_args.args[0].settings.prefix_reuse
