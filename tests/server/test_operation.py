"""Access, limits, clients that misbehave, signals and dead ranks."""

import os
import re
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.marks import slow_cases
from tests.server.servers import Server, wait_until

ENDLESS = {"prompt": "a", "max_tokens": 40_000}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:2", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://example.com", "Host": "example.com", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Origin": "http://localhost:2", "Host": "localhost:2"}, 200),
        ({"Host": "[::1]:2"}, 200),
    ],
)
def test_a_page_from_another_site_is_refused(server, headers, status):
    response = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    assert response.status_code == server.http.get("/v1/models", headers=headers).status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_the_page_can_load_nothing(server):
    response = server.http.get("/")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert not re.search(r"https?:|innerHTML", response.text)


@pytest.mark.parametrize(
    ("method", "path", "content", "status"),
    [
        ("POST", "/v1/completions", b"{", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b"\xff", 400),
        ("POST", "/v1/completions", b"[" * 100_000, 400),
        ("POST", "/v1/completions", b" " * (5 << 20), 413),
        ("POST", "/v1/completions", [b" " * (1 << 20)] * 5, 413),
        ("GET", "/v1/completions", None, 405),
        ("POST", "/v1/embeddings", b"{}", 404),
    ],
    ids=lambda value: str(value)[:16],
)
def test_every_error_has_openais_shape(server, method, path, content, status):
    response = server.http.request(method, path, content=content)
    assert response.status_code == status and response.json()["error"]["message"]


def test_a_client_that_wants_another_route_learns_which_there_are(server):
    with pytest.raises(openai.NotFoundError, match=r"no route /v1/responses.*/v1/chat/completions"):
        server.client.responses.create(model=server.name, input="hello")


def test_a_client_that_sends_all_of_a_large_body_first_learns_why_it_is_refused(server):
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.urlopen(f"{server.url}/v1/completions", b" " * (50 << 20))


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_hangs_up_frees_its_places(server, stream):
    dropped = server.metric("anyshard_requests_total", route="/v1/completions", status="499")
    with server.send_only(ENDLESS | {"n": 23, "stream": stream}):
        server.wait_for_answers(23)
        with pytest.raises(openai.RateLimitError) as caught:
            server.complete(n=2)
        assert caught.value.response.headers["retry-after"] and server.complete(max_tokens=1).choices
    server.wait_for_answers(0)
    assert server.metric("anyshard_requests_total", route="/v1/completions", status="499") == dropped + 1


def test_a_client_that_reads_nothing_stalls_no_one(server):
    before = server.metric("anyshard_answers_total", finish_reason="length")
    # Each echo is half a megabyte, and together they are more than the sockets hold.
    body = {"prompt": "a" * 900, "n": 16, "echo": True, "logprobs": 20, "max_tokens": 20, "stream": True}
    with server.send_only(body) as unread:
        wait_until(lambda: server.metric("anyshard_answers_total", finish_reason="length") == before + 16)
        assert server.complete().usage.completion_tokens == 16
        assert b"data: [DONE]\n" in unread.makefile("rb")


def test_a_request_is_counted_and_logged_without_its_text(server):
    tokens, lines = server.metric("anyshard_tokens_total", kind="completion"), len(server.log.splitlines())
    server.complete("a secret", max_tokens=7)
    server.http.post("/v1/completions?a=secret", json={"prompt": "a", "secret": 1})
    server.http.get("/%0Afalse%1B")
    assert server.metric("anyshard_tokens_total", kind="completion") == tokens + 7
    assert server.http.get("/health").json() == {"status": "ok"}
    good, bad, unknown = [line for line in server.log.splitlines()[lines:] if "/metrics" not in line][:3]
    assert re.search(r"POST /v1/completions 200 \S+ prompt=8 cached=\d completion=7$", good)
    assert " 400 " in bad and "/%0Afalse%1B 404" in unknown
    assert "secret" not in server.log and "Traceback" not in server.log


@pytest.mark.parametrize("launcher", [[], *slow_cases(TORCHRUN)], ids=["ranks", "torchrun"])
def test_a_key_is_needed_and_sigterm_lets_requests_finish(folder, tmp_path, launcher):
    with Server(tmp_path / "log", folder, "--ranks", 2, launcher=launcher, ANYSHARD_API_KEY="sesame") as server:
        for path, status in {"/v1/models": 401, "/metrics": 401, "/": 200, "/health": 200}.items():
            assert server.http.get(path, headers={"Authorization": b"Bearer \xe9"}).status_code == status
        assert server.http.get("/v1/models", headers={"Host": "a.proxy"}).status_code == 200
        stream = server.complete(max_tokens=400, stream=True, stream_options={"include_usage": True})
        next(stream)
        os.killpg(server.process.pid, signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 400
        status = server.process.wait(30)
        assert launcher or status == 0  # torchrun has its own
        assert not psutil.wait_procs(server.processes[1:], 5)[1]
        assert server.log.index("stopping") < server.log.index("completion=400") and "sesame" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["ranks", "torchrun"])
def test_a_dead_rank_fails_the_requests_and_ends_the_server(folder, tmp_path, launcher):
    flags = "--ranks", 2, "--bits", 8
    with Server(tmp_path / "log", folder, *flags, launcher=launcher) as server, ThreadPoolExecutor(1) as client:
        stream, whole = server.complete(stream=True, **ENDLESS), client.submit(server.complete, **ENDLESS)
        server.wait_for_answers(2)
        server.rank(1).kill()
        with pytest.raises(openai.APIError, match="rank 1"):
            list(stream)
        assert whole.exception().status_code == 503
        assert server.process.wait(30) == 1 and re.search("error: .*rank 1", server.log)


@pytest.mark.slow
def test_a_second_ctrl_c_fails_the_requests_that_the_first_waits_for(folder, tmp_path):
    with Server(tmp_path / "log", folder, "--bits", 8) as server:
        stream = server.complete(stream=True, **ENDLESS)
        os.killpg(server.process.pid, signal.SIGINT)
        wait_until(lambda: "stopping" in server.log)
        next(stream)
        os.killpg(server.process.pid, signal.SIGINT)
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
        assert server.process.wait(10) == 130 and "Traceback" not in server.log
