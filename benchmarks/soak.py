"""Mixed requests from many clients, a fifth of them bad or dropped, and then a pause past the ranks' timeout."""

import asyncio
import json
import random
import time
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.contenders import MODELS
from benchmarks.server import Server, serving
from benchmarks.timing import print_table

REQUESTS, CLIENTS, RANKS = 2000, 32, 3
TIMEOUT_SECONDS, IDLE_SECONDS = 30, 90
RECHECKED = 100
CHAT, COMPLETIONS = "chat/completions", "completions"
# The cache grows until its budget is used up. This one is small, so that the rest of the memory can be seen.
CACHE_SIZE = "200MB"
WORDS = Path("docs/architecture.md").read_text().split()
MALFORMED = [
    b"{",
    b"\xff\xfe",
    b"[" * 5000,
    b" " * (5 << 20),
    {"prompt": ""},
    {"prompt": [10**9]},
    {"prompt": "word " * 20000},
    {"prompt": "a", "n": 1000},
    {"prompt": "a", "model": "another"},
    {"prompt": "a", "temperature": "hot"},
    {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 7}}}},
]


def good_request(rng: random.Random) -> tuple[str, dict]:
    start = rng.randrange(len(WORDS) - 200)
    text = " ".join(WORDS[start : start + rng.choice([3, 10, 10, 30, 150])])
    body = {"seed": rng.randrange(1000), "max_tokens": rng.choice([1, 8, 16, 48]), "stream": rng.random() < 0.5}
    body |= rng.choice([{}, {}, {"temperature": 0}, {"n": 2}, {"stop": ["e t", "."]}, {"frequency_penalty": 0.5}])
    if rng.random() < 0.3:
        return COMPLETIONS, body | {"prompt": text} | rng.choice([{}, {"echo": True, "logprobs": 3}])
    schema = {"type": "object", "properties": {f"n{start}": {"type": "integer"}}, "required": [f"n{start}"]}
    tool = {"type": "function", "function": {"name": "count", "parameters": schema}}
    extras = [
        {"logprobs": True, "top_logprobs": 5},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "count", "schema": schema}}},
        {"tools": [tool], "tool_choice": "required"},
    ]
    return CHAT, body | {"messages": [{"role": "user", "content": text}]} | rng.choice([{}, {}, {}, *extras])


async def answer_texts(server: Server, route: str, body: dict) -> dict[int, str]:
    """Raises unless every answer ends."""
    texts, ended = dict.fromkeys(range(body.get("n", 1)), ""), 0
    async for message in server.messages(route, body):
        for choice in message["choices"]:
            fields = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            calls = "".join(json.dumps(call["function"]) for call in fields.get("tool_calls", ()))
            texts[choice["index"]] += (fields.get("content") or "") + calls
            ended += choice["finish_reason"] is not None
    assert ended == len(texts)
    return texts


async def misbehave(server: Server, rng: random.Random) -> str:
    if rng.random() < 0.5:
        reader, writer = await server.send(COMPLETIONS, rng.choice(MALFORMED))
        outcome = "Malformed, refused"
        with suppress(ConnectionError):  # a body that is too large may be cut off as it is sent
            status = (await reader.readline()).split()[1]
            assert status in (b"400", b"404", b"413"), status
    else:
        route, body = good_request(rng)
        reader, writer = await server.send(route, body | {"max_tokens": 4000, "ignore_eos": True})
        outcome = "Dropped"
        await asyncio.sleep(rng.choice([0, 0.05, 1, 3]))
    writer.transport.abort()
    return outcome


def megabytes(server: Server) -> float:
    return sum(process.memory_full_info().pss for process in server.processes) / 1e6


def cpu_seconds(server: Server) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.processes)


async def soak(server: Server) -> None:
    numbers, outcomes, answered, memory = iter(range(REQUESTS)), Counter({"Good, failed": 0}), [], []

    async def client() -> None:
        for number in numbers:
            rng = random.Random(number)
            if number % 5 == 0:
                outcomes[await misbehave(server, rng)] += 1
            else:
                request = good_request(rng)
                try:
                    answered.append((request, await answer_texts(server, *request)))
                    outcomes["Good, answered"] += 1
                except (AssertionError, KeyError, OSError, EOFError):
                    outcomes["Good, failed"] += 1
            if outcomes.total() % (REQUESTS // 5) == 0:
                memory.append(megabytes(server))

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    await asyncio.sleep(1)
    before = cpu_seconds(server)
    time.sleep(IDLE_SECONDS)
    idle = (cpu_seconds(server) - before) / IDLE_SECONDS
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as response:
        assert b"anyshard_answers_in_progress 0.0" in response.read()
    sample = random.Random(0).sample(answered, RECHECKED)
    same = sum([await answer_texts(server, *request) == texts for request, texts in sample])
    assert "Traceback" not in server.log.read_text()
    rows = [
        *sorted(outcomes.items()),
        ("Memory of all processes after each fifth, MB", ", ".join(f"{each:.0f}" for each in memory)),
        (f"CPU of all processes, idle for {IDLE_SECONDS} s", f"{idle:.2%} of a core"),
        ("Then asked again alone, and the same", f"{same} of {RECHECKED}"),
    ]
    print_table([f"{REQUESTS:,} requests", "Result"], rows)


if __name__ == "__main__":
    flags = "--ranks", RANKS, "--bits", 4, "--cache-size", CACHE_SIZE
    with serving(MODELS["135M"], *flags, ANYSHARD_TIMEOUT=str(TIMEOUT_SECONDS)) as running:
        asyncio.run(soak(running))
