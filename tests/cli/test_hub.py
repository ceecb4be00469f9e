"""Models from a stand-in for the hub, which has two revisions and can stop answering."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import anyshard as ash
from tests.tiny import save_with_tokenizer, tiny_model

COMMITS = {"main": "a" * 40, "old": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.server.state == "drops connections":
            return
        revision, _, filename = self.path.removeprefix("/some/model/resolve/").partition("/")
        commit = COMMITS.get(revision, revision)
        path = self.server.root / commit / filename
        data = path.read_bytes() if path.is_file() else b""
        self.send_response(401 if self.server.state == "answers 401" else 200 if data else 404)
        if self.server.state == "up":
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            if not data:
                self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for seed, commit in enumerate(COMMITS.values()):
        save_with_tokenizer(tmp_path / commit, seed=seed, intermediate_size=64 + 32 * seed)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.state, server.requests = tmp_path, "up", 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # its client, which keeps its first endpoint
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_every_command_takes_a_revision(hub, run, tmp_path):
    old = ash.from_pretrained("some/model", revision="old")
    assert old.lm_head.weight.equal(tiny_model(seed=1, intermediate_size=96).lm_head.weight)
    assert run("quantize", "some/model", "--revision", "old", "-o", tmp_path / "small")[0] == 0
    assert ash.from_pretrained(tmp_path / "small").config.intermediate_size == 96
    for command, *options in (
        ["plan"],
        ["generate", "--prompt", "hello", "--temperature", 0.1, "--seed", 0, "--max-new-tokens", 9],
    ):
        found = run(command, "some/model", "--revision", "old", *options)[:2]
        assert (
            found == run(command, tmp_path / COMMITS["old"], *options)[:2] != run(command, "some/model", *options)[:2]
        )


@pytest.mark.parametrize("state", ["drops connections", "answers 401"])
def test_a_cached_model_loads_at_once_while_the_hub_is_down(state, hub, run):
    command = ("generate", "some/model", "--prompt", "hello", "--max-new-tokens", 3)
    _, expected, _ = run(*command)
    hub.state, hub.requests = state, 0
    found = run(*command)
    assert found[:2] == (0, expected) and "using the cached some/model" in found[2] and hub.requests == 1
