"""Timing that is fair on a noisy machine: contenders take turns, and each gets its median."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def interleaved(contenders: Mapping[str, Callable[[], object]], rounds: int, warms_up: bool = True) -> dict[str, float]:
    """Median seconds of each contender, after any warm-up round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warms_up):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[-rounds:]) for name, times in seconds.items()}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def repeat(function: Callable[[], object], count: int) -> None:
    for _ in range(count):
        function()
