"""What HTTP costs beside `LLM.generate`, how long clients wait, and what a conversation's second turn saves."""

import asyncio
import itertools
import random
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import openai
from transformers import AutoTokenizer

import anyshard as ash
from benchmarks.contenders import quantized_folder
from benchmarks.server import Server, serving
from benchmarks.timing import interleaved, print_table

CLIENTS, PROMPT_TOKENS, NEW_TOKENS = 16, 32, 128
CONVERSATION_TOKENS = 2000
CASES = (("135M", 1, 9), ("135M", 2, 9), ("1.7B", 1, 3))  # a model, its ranks, and the rounds to time
_rng = random.Random(0)


def new_prompt(tokens: int = PROMPT_TOKENS) -> list[int]:
    return _rng.choices(range(100, 30000), k=tokens)


async def ask_plainly(server: Server, stream: bool) -> None:
    body = {"prompt": new_prompt(), "max_tokens": NEW_TOKENS, "ignore_eos": True, "stream": stream}
    messages = [each async for each in server.messages("completions", body)]
    assert messages[-1]["choices"][0]["finish_reason"] == "length"


async def ask_with_openai(client: openai.AsyncOpenAI) -> None:
    stream = await client.completions.create(
        model="model", prompt=new_prompt(), max_tokens=NEW_TOKENS, stream=True, extra_body={"ignore_eos": True}
    )
    assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"


def throughput(server: Server, llm: ash.LLM, loop: asyncio.Runner, rounds: int) -> list[str]:
    async def all_at_once(ask, *arguments) -> None:
        await asyncio.gather(*(ask(*arguments) for _ in range(CLIENTS)))

    client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none")
    contenders = {
        "direct": lambda: llm.generate([new_prompt() for _ in range(CLIENTS)], NEW_TOKENS, 1.0, ignore_eos=True),
        "whole": lambda: loop.run(all_at_once(ask_plainly, server, False)),
        "streamed": lambda: loop.run(all_at_once(ask_plainly, server, True)),
        "openai": lambda: loop.run(all_at_once(ask_with_openai, client)),
    }
    direct, *others = interleaved(contenders, rounds).values()
    return [f"{CLIENTS * NEW_TOKENS / direct:.0f}", *(f"{direct / seconds:.2f}x" for seconds in others)]


async def waits(server: Server, clients: int, requests: int) -> list[str]:
    """Each client sends its next request when its last has ended."""
    first: list[float] = []
    between: list[float] = []

    async def client() -> None:
        for _ in range(requests):
            body = {"prompt": new_prompt(128), "max_tokens": _rng.randint(32, 96), "ignore_eos": True, "stream": True}
            times = [time.perf_counter()] + [time.perf_counter() async for _ in server.messages("completions", body)]
            first.append(times[1] - times[0])
            between.extend(later - earlier for earlier, later in itertools.pairwise(times[1:]))

    await asyncio.gather(*(client() for _ in range(clients)))
    return [f"{1000 * np.percentile(each, percent):,.1f}" for each in (first, between) for percent in (50, 99)]


async def turn(server: Server, messages: list[dict]) -> float:
    """Adds the answer to the messages, and returns the seconds to its first token."""
    started, first, text = time.perf_counter(), 0.0, ""
    body = {"messages": messages, "max_tokens": 48, "temperature": 0, "stream": True}
    async for chunk in server.messages("chat/completions", body):
        first = first or time.perf_counter() - started
        text += chunk["choices"][0]["delta"].get("content", "")
    messages.append({"role": "assistant", "content": text})
    return first


async def two_turns(server: Server, folder: Path, rounds: int) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.decode(tokenizer.encode(Path("docs/architecture.md").read_text())[:CONVERSATION_TOKENS])
    firsts, seconds = [], []
    for number in range(rounds):
        messages = [{"role": "user", "content": f"Text {number}:\n{text}\n\nWhat is this text about?"}]
        firsts.append(await turn(server, messages))
        messages.append({"role": "user", "content": "Which part of it would you read first, and why?"})
        seconds.append(await turn(server, messages))
    first, second = statistics.median(firsts), statistics.median(seconds)
    return [f"{1000 * first:,.0f}", f"{1000 * second:,.0f}", f"{first / second:.0f}x"]


def main() -> None:
    speeds, latencies, turns = [], [], []
    for name, ranks, rounds in CASES:
        folder = quantized_folder(name)
        start = partial(serving, folder, "--ranks", ranks, "--served-model-name", "model")
        with start() as server, ash.LLM(folder, ranks) as llm, asyncio.Runner() as loop:
            speeds.append([name, ranks, *throughput(server, llm, loop, rounds)])
            print(speeds[-1], file=sys.stderr)
            if ranks == 1:
                for clients, requests in (1, 20), (CLIENTS, 7):
                    latencies.append([name, clients, *loop.run(waits(server, clients, requests))])
                turns.append([name, *loop.run(two_turns(server, folder, 5))])
    print_table(["Model", "Ranks", "`LLM.generate`, tokens/s", "Whole", "Streamed", "Streamed to `openai`"], speeds)
    print_table(["Model", "Clients", "First token: median ms", "99%", "Between tokens: median ms", "99%"], latencies)
    print_table(["Model", "First turn, ms", "Second turn, ms", "Sooner"], turns)


if __name__ == "__main__":
    main()
