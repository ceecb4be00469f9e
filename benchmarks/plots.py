"""Draws the plots from the tables in docs/benchmarks.md, so that the two cannot differ."""

import matplotlib.pyplot as plt

from benchmarks import page

COLOURS = {"anyshard": "tab:blue", "llama.cpp": "tab:orange", "transformers, bf16": "tab:gray"}


def generation() -> None:
    tables = page.tables("generate")
    jobs = [(size, phase) for size in ("1.7B", "135M") for phase in ("decode", "prefill")]
    figure, axes = plt.subplots(
        len(tables), 4, figsize=(9, 0.5 + 1.4 * len(tables)), layout="constrained", squeeze=False
    )
    for (kernel, rows), row_of_axes in zip(tables.items(), axes):
        row_of_axes[0].set_ylabel(kernel, fontweight="bold")
        by_job = {row["Tokens per second"]: row for row in rows}
        for (size, phase), plot in zip(jobs, row_of_axes):
            rates = [float(by_job[f"{size}, {phase} at 256"][name].split()[0]) for name in COLOURS]
            bars = plot.barh([*COLOURS], rates, color=[*COLOURS.values()])
            plot.bar_label(bars, [f"{rate:.{int(rate < 100)}f}" for rate in rates], padding=3)
            plot.set(xlim=(0, 1.3 * max(rates)), xticks=[], ylim=(2.6, -0.6))
            plot.set_title(f"{size}, {phase}", fontsize=10, loc="left")
            plot.tick_params(left=False, labelleft=plot is row_of_axes[0])
            plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Tokens per second on 2 cores: SmolLM2, 4-bit weights, a prompt of 256 tokens", fontsize=11)
    figure.savefig(page.DOCS / "generation.png", dpi=100)


def widths() -> None:
    *rows, peer = page.tables("quality")[""]
    stored, plain, with_zeros, times = ([float(row[name]) for row in rows] for name in list(peer)[1:])
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.semilogy(stored, plain, "o-", label="anyshard")
    left.semilogy([bits + 0.5 for bits in stored], with_zeros, "o-", label="with zero points")
    left.plot(float(peer["Bits stored"]), float(peer["KL"]), "kx", label="Q4_0")
    left.set(xlabel="bits stored for each weight", ylabel="KL divergence from fp32")
    left.legend()
    right.plot(stored, times, "o-")
    right.set(xlabel="bits stored for each weight", ylabel="ms for one row, 4096x4096", ylim=(0, 1.1 * max(times)))
    figure.savefig(page.DOCS / "widths.png", dpi=100)


def draw() -> None:
    generation()
    widths()
