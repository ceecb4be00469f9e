"""The time and memory that loading a real mixture of experts at 4 bits takes, in fresh processes."""

import anyshard as ash
from benchmarks.contenders import MODELS
from benchmarks.loading import load
from benchmarks.timing import print_table

if __name__ == "__main__":
    rows = []
    for ranks in (1, 2, 3):
        runs = ash.launch(load, MODELS["Granite"], ranks=ranks, timeout=600)
        seconds, peak, target = max(runs, key=lambda run: run[1] / run[2])
        rows.append([ranks, f"{seconds:.1f} s", f"{peak:.0f} MB", f"{target:.0f} MB"])
    print_table(["Ranks, at 4 bits", "First token", "Peak of a rank", "1.3x its weights + 300 MB"], rows)
