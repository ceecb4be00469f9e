"""Draws the plots from the tables in docs/benchmarks.md, so that the two cannot differ."""

import matplotlib.pyplot as plt

from benchmarks import page

COLOURS = {"anyshard": "tab:blue", "llama.cpp": "tab:orange", "transformers": "tab:gray"}


def generation() -> None:
    """A row of plots for each machine and length of prompt."""
    tables = page.tables("generate")
    settings = [(kernel, length) for kernel in tables for length in (256, 2048)]
    jobs = [(size, phase) for size in ("1.7B", "135M") for phase in ("decode", "prefill")]
    figure, axes = plt.subplots(len(settings), 4, figsize=(9, 0.5 + 1.15 * len(settings)), layout="constrained")
    for (kernel, length), plots in zip(settings, axes):
        plots[0].set_ylabel(f"{kernel}\n{length} tokens", fontweight="bold", fontsize=9)
        by_job = {row["Tokens per second"]: row for row in tables[kernel]}
        for (size, phase), plot in zip(jobs, plots):
            row = by_job[f"{size}, {phase} at {length}"]
            rates = {name: float(row[name].split()[0]) for name in COLOURS if row.get(name)}
            bars = plot.barh([*rates], [*rates.values()], color=[COLOURS[name] for name in rates])
            plot.bar_label(bars, [f"{rate:.1f}" if rate < 100 else f"{rate:.0f}" for rate in rates.values()], padding=3)
            plot.set(xlim=(0, 1.3 * max(rates.values())), xticks=[], ylim=(2.6, -0.6))
            plot.set_title(f"{size}, {phase}", fontsize=10, loc="left")
            plot.tick_params(left=False, labelleft=plot is plots[0])
            plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.align_ylabels()
    figure.suptitle("Tokens per second on 2 cores, by kernel and length of prompt: SmolLM2 at 4 bits", fontsize=11)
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
