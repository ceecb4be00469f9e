"""Models from a stand-in for the hub, which has two revisions and can stop answering."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants

import anyshard as ash
from tests.foreign.files import rewrite_gguf
from tests.tiny import save_with_tokenizer, tiny_model

COMMITS = {"main": "a" * 40, "old": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.server.state == "drops connections":
            return
        if self.server.state == "up" and self.path.startswith("/api/models/some/model") and self.server.lists_files:
            self._list_files()
            return
        revision, _, filename = self.path.removeprefix("/some/model/resolve/").partition("/")
        commit = COMMITS.get(revision, revision)
        path = self.server.root / commit / filename
        if self.server.state == f"fails for {filename}":
            self.send_error(503)
            return
        data = path.read_bytes() if path.is_file() else b""
        self.send_response(401 if self.server.state == "answers 401" else 200 if data else 404)
        if self.server.state == "is a mirror" and not data:
            pass  # its 404 names no commit
        elif self.server.state != "answers 401":
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            if not data:
                self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def _list_files(self):
        folder = self.server.root / COMMITS["main"]
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
        data = json.dumps({"id": "some/model", "sha": COMMITS["main"], "siblings": files}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for seed, commit in enumerate(COMMITS.values()):
        save_with_tokenizer(tmp_path / commit, seed=seed, intermediate_size=64 + 32 * seed)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.state, server.requests, server.lists_files = tmp_path, "up", 0, False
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


@pytest.mark.parametrize("filename", ["generation_config.json", "chat_template.jinja"])
def test_only_a_404_means_that_a_file_is_absent(filename, hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    hub.state = f"fails for {filename}"
    with pytest.raises(OSError, match=f"did not give its {filename}"):
        ash.LLM("some/model")
    hub.state = "drops connections"
    with pytest.warns(UserWarning, match="using the cached"), pytest.raises(OSError, match="the cache cannot say"):
        ash.LLM("some/model")


def test_a_mirrors_plain_404_means_absent_and_is_remembered(hub):
    hub.state = "is a mirror"
    expected = ash.LLM("some/model").generate(["hello"], 4)
    hub.state = "drops connections"
    with pytest.warns(UserWarning, match="using the cached"):
        assert ash.LLM("some/model").generate(["hello"], 4) == expected


def test_a_whole_download_lists_what_the_model_lacks(hub, tmp_path):
    expected = ash.LLM("some/model").generate(["hello"], 4)
    shutil.rmtree(next(Path(constants.HF_HUB_CACHE).glob("*/.no_exist")))
    listing = [SimpleNamespace(path=path.name) for path in (tmp_path / COMMITS["main"]).iterdir()]
    hub.state = "drops connections"
    with mock.patch("huggingface_hub.get_cached_repo_tree", return_value=listing), pytest.warns(UserWarning):
        assert ash.LLM("some/model").generate(["hello"], 4) == expected


def test_a_repository_of_pickles_is_named_as_one(hub, tmp_path):
    hub.lists_files, folder = True, tmp_path / COMMITS["main"]
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="weights are pickles"):
        ash.from_pretrained("some/model")


def test_a_gguf_file_is_chosen_by_its_type(hub, run, tmp_path):
    hub.lists_files = True
    (folder := tmp_path / COMMITS["main"] / "Q4_0").mkdir()
    rewrite_gguf("llama", folder / "model-Q4_0.gguf", [Type.Q4_0], split_max_tensors=20)
    rewrite_gguf("llama", folder.parent / "model.Q8_0.gguf", [Type.Q8_0])
    rewrite_gguf("llama", folder.parent / "mmproj-Q4_0.gguf")
    options = ("--prompt", "hello", "--max-new-tokens", 3)
    expected = run("generate", min(folder.iterdir()), *options)[:2]
    assert expected[0] == 0 and run("generate", "some/model:Q4_0", *options)[:2] == expected
    assert len(list((tmp_path / "cache").rglob("*.gguf"))) == 2
    assert "It has Q4_0/model-Q4_0-00001-of-00002.gguf, model.Q8_0.gguf" in run("plan", "some/model:Q2_K")[2]
    hub.state = "drops connections"
    found = run("generate", "some/model:Q4_0", *options)
    assert found[:2] == expected and "using the cached some/model" in found[2]
    assert "did not list its files" in run("generate", "other/model:Q4_0", *options)[2]
