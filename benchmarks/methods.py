"""The default format at 4 bits beside groups of 32, on 2 cores. Speculation is off."""

import anyshard as ash
from benchmarks.contenders import MODELS, Anyshard, Case, best_rates
from benchmarks.timing import print_table

CASES = {
    "1.7B": [Case(1, 256, 3, 16), Case(1, 2048, 1, 8), Case(8, 32, 1, 4), Case(32, 32, 1, 2)],
    "135M": [Case(1, 256, 9, 64), Case(1, 2048, 3, 32), Case(8, 32, 5, 16), Case(32, 32, 3, 8)],
}


def compare(model: str) -> list[list[str]]:
    rows = []
    with (
        ash.LLM(MODELS[model], bits=4, speculation=False) as default,
        ash.LLM(MODELS[model], bits=4, group_size=32, speculation=False) as narrow,
    ):
        for case in CASES[model]:
            found = best_rates({"default": [Anyshard(default)], "narrow": [Anyshard(narrow)]}, case)
            size = f"{case.length}" if case.requests == 1 else f"{case.requests} x {case.length}"
            pairs = zip(found["default"], found["narrow"])
            rows.append(
                [f"{model} at {size}", *(f"{own:.1f} / {other:.1f} = {own / other:.2f}" for own, other in pairs)]
            )
    return rows


if __name__ == "__main__":
    print_table(["Tokens per second", "Prefill", "Decoding"], [row for model in CASES for row in compare(model)])
