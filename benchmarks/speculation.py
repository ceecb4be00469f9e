"""What speculation gains at 4 bits on 2 cores, in the time from an answer's first token to its last."""

import statistics
import time
from contextlib import ExitStack

import torch

import anyshard as ash
from benchmarks.contenders import quantized_folder
from benchmarks.timing import print_table

TOKENS = 96
_CODE = '''def total_price(items, tax):
    """Adds up the prices of the items, with tax."""
    result = 0
    for item in items:
        if item.count < 0:
            raise ValueError("a count cannot be negative")
        result += item.price * item.count
    if tax is not None:
        result = result * (1 + tax)
    return round(result, 2)'''
_PROSE = (
    "The museum opens at nine in the morning and closes at six in the evening. Visitors who arrive by train should "
    "take the second exit and walk along the river for ten minutes. Tickets are cheeper on weekdays, and children "
    "under twelve go in for free. Large bags must be left at the desk, and photograps are allowed without a flash."
)
QUESTIONS = {
    "Editing code": f"Rename the variable `result` to `total`, and give the whole function:\n\n{_CODE}",
    "Editing prose": f"Correct the spelling mistakes in this text, and change nothing else:\n\n{_PROSE}",
    "Why the sky is blue": "Why is the sky blue?",
    "A story": "Write a story about a lighthouse keeper.",
    "Advice": "What should I think about before I adopt a dog?",
}


def rate(llm: ash.LLM, question: str) -> tuple[float, list[int]]:
    messages = [{"role": "user", "content": question}]
    llm.chat(messages, max_new_tokens=1)  # so that the prompt is in the cache
    time.sleep(0.1)
    start = time.perf_counter()
    tokens = llm.chat(messages, max_new_tokens=TOKENS).tokens
    return len(tokens) / (time.perf_counter() - start), tokens


def compare(model: str, rounds: int) -> list[list[str]]:
    settings = [{"speculation": False}, {}, *[{"draft_model": quantized_folder("135M")}] * (model != "135M")]
    rows = []
    with ExitStack() as stack:
        llms = [stack.enter_context(ash.LLM(quantized_folder(model), **each)) for each in settings]
        for title, question in QUESTIONS.items():
            results = [[rate(llm, question) for llm in llms] for _ in range(rounds)]
            assert len({tuple(tokens) for each in results for _, tokens in each}) == 1
            plain, *others = (statistics.median(speed for speed, _ in runs) for runs in zip(*results))
            cells = [f"{each:.1f} ({each / plain:.2f})" for each in others]
            rows.append([f"{model}: {title}", f"{plain:.1f}", *cells, *[""] * (2 - len(cells))])
    return rows


if __name__ == "__main__":
    torch.set_num_threads(2)
    header = ["Tokens per second", "Off", "N-grams, the default", "135M as the draft"]
    print_table(header, compare("1.7B", rounds=3) + compare("135M", rounds=11))
