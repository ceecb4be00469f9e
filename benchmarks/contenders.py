"""Times engines on the same prompts. They take turns, and each gets the medians of the best of its settings."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import anyshard as ash
from anyshard.convert.formats.folder import ModelFolder
from anyshard.quality.quantizing import write_quantized
from anyshard.spec.widths import Widths
from anyshard.store.model_files import QUANTIZED_VERSION

MODELS = {
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
CONVERTED = Path("build/models")
_DECODING_ROUNDS = 7
_starts = itertools.count(100)


class Contender(Protocol):
    def prepare(self, requests: int, tokens: int) -> None:
        """Makes room for this many requests of this many tokens. It is not timed."""

    def read_prompts(self, prompts: list[list[int]]) -> None:
        """Chooses the first token of each answer."""

    def decode(self, steps: int) -> None:
        """Adds this many tokens to each answer."""

    def release(self) -> None: ...


class Anyshard:
    """Through `LLM.generate`. An answer goes on in a new call, which finds its tokens in the cache."""

    def __init__(self, llm: ash.LLM) -> None:
        self._llm = llm

    def prepare(self, requests: int, tokens: int) -> None:
        pass

    def release(self) -> None:
        pass

    def read_prompts(self, prompts: list[list[int]]) -> None:
        self._sequences = prompts
        assert all(answer.reused_tokens == 0 for answer in self._extend(1))

    def decode(self, steps: int) -> None:
        assert all(answer.reused_tokens == answer.prompt_tokens - 1 for answer in self._extend(steps))

    def _extend(self, tokens: int) -> list:
        answers = self._llm.generate(self._sequences, max_new_tokens=tokens, ignore_eos=True)
        self._sequences = [sequence + answer.tokens for sequence, answer in zip(self._sequences, answers)]
        return answers


class Case(NamedTuple):
    requests: int
    length: int  # of each prompt
    prompt_rounds: int
    steps: int  # of each round of decoding


class Rates(NamedTuple):
    """In tokens per second, of all requests together."""

    prompt: float
    decoding: float


def quantized_folder(model: str) -> Path:
    if not (folder := CONVERTED / f"{model}-v{QUANTIZED_VERSION}").exists():
        write_quantized(ModelFolder(MODELS[model]), Widths(4), folder)
    return folder


def gguf_file(model: str) -> Path:
    from benchmarks.llama_cpp_peer import write_gguf

    if not (path := CONVERTED / f"{model}-Q4_0.gguf").exists():
        CONVERTED.mkdir(parents=True, exist_ok=True)
        write_gguf(MODELS[model], path)
    return path


def _seconds(function: Callable[..., object], *args: object) -> float:
    time.sleep(0.1)  # until the last contender's threads have stopped spinning
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def best_rates(contenders: Mapping[str, Sequence[Contender]], case: Case) -> dict[str, Rates]:
    """Each name has a contender for each of its settings."""
    everyone = [each for settings in contenders.values() for each in settings]
    prompt_seconds: dict[Contender, list[float]] = {each: [] for each in everyone}
    decoding_seconds: dict[Contender, list[float]] = {each: [] for each in everyone}
    for _ in range(case.prompt_rounds):
        # No two prompts start alike, so nothing is reused.
        prompts = [list(range(start, start + case.length)) for start in itertools.islice(_starts, case.requests)]
        for each in everyone:
            each.prepare(case.requests, case.length + _DECODING_ROUNDS * case.steps + 1)
            prompt_seconds[each].append(_seconds(each.read_prompts, prompts))
    for _ in range(_DECODING_ROUNDS):
        for each in everyone:
            decoding_seconds[each].append(_seconds(each.decode, case.steps))
    for each in everyone:
        each.release()
    return {
        name: Rates(
            case.requests * case.length / min(statistics.median(prompt_seconds[each]) for each in settings),
            case.requests * case.steps / min(statistics.median(decoding_seconds[each]) for each in settings),
        )
        for name, settings in contenders.items()
    }
