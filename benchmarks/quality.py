"""What quantizing loses, for its bytes, beside llama.cpp's types.

python -m benchmarks.quality 135M | 1700M | 1700M_calibrated | gpt2 | granite
"""

import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch

from anyshard.convert.formats.folder import ModelFolder
from anyshard.hf.pretrained import load_model
from anyshard.spec.widths import Widths
from benchmarks.contenders import MODELS
from benchmarks.divergence import LONG_TOKENS, Divergences, Judge, logits_of
from benchmarks.timing import print_table


class Case(NamedTuple):
    model: str
    ours: list[str]  # options of `anyshard quantize`. A peer's type after --size stands for its bytes.
    peers: tuple[str, ...] = ()


_TYPES = ("IQ2_M", "IQ3_XXS", "IQ4_XS", "Q4_K_M")
CASES = {
    "135M": Case(
        MODELS["135M"],
        [
            *(f"--bits {bits}" for bits in (2, 3, 4, 5, 6, 8)),
            "--size IQ4_NL",
            *(f"--bits {bits} --calibrate" for bits in (2, 3, 4)),
            "--size IQ4_NL --calibrate",
        ],
        ("Q4_0", "IQ4_NL", "Q5_0", "Q8_0"),
    ),
    "1700M": Case(MODELS["1.7B"], ["--bits 4", *(f"--size {name}" for name in _TYPES)], _TYPES),
    # Just below those types' bytes. It takes long enough without running the peer again.
    "1700M_calibrated": Case(MODELS["1.7B"], [f"--size {mb}MB --calibrate" for mb in (612.9, 678.2, 938.5, 1053.7)]),
    "gpt2": Case("openai-community/gpt2", ["--bits 4", "--bits 8", "--bits 4 --calibrate"]),
    "granite": Case(MODELS["Granite"], ["--bits 4", "--bits 8", "--bits 4 --calibrate"]),
}


def run_quantize(arguments: list[str]) -> tuple[float, int]:
    """The command's seconds and its peak memory in bytes, both with its imports."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "anyshard", "quantize", *arguments]) as process:
        while process.poll() is None:
            # What `wait4` reports would start from this process's own peak.
            found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
            peak = 1024 * int(found[1]) if found else peak
            time.sleep(0.2)
    if process.returncode:
        raise RuntimeError(f"anyshard quantize {' '.join(arguments)} failed")
    return time.perf_counter() - start, peak


def cells(nbytes: int, found: Divergences, peer: Divergences | None = None) -> list[str]:
    means = [found.mean, *map(mean, found.whole.values()), found.windows(is_whole=False).mean()]
    ratios = [found.over(peer, is_whole) if peer else "" for is_whole in (True, False)]
    return [f"{nbytes / 1e6:.1f}", *(f"{each:.3g}" for each in means), *ratios]


def main(case: Case) -> None:
    torch.set_num_threads(2)
    judge, peers, rows = Judge(case.model, LONG_TOKENS), {}, []
    if case.peers:
        from benchmarks.quality_peer import peer_result

        peers = {file_type: peer_result(file_type, judge) for file_type in case.peers}
    for options in case.ours:
        arguments = [str(peers[word][0]) if word in peers else word for word in options.split()]
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak = run_quantize([case.model, *arguments, "-o", folder])
            loaded = load_model(partial(ModelFolder, folder), None, Widths(), None, None)
        peer = next((peers[word][1] for word in options.split() if word in peers), None)
        quality = cells(loaded.stored_bytes, judge.divergences(logits_of(loaded.model)), peer)
        rows.append([f"`{options}`", *quality, f"{seconds:.0f}", f"{peak / 1e6:.0f}"])
        print(rows[-1], file=sys.stderr)
    rows += [[f"llama.cpp {file_type}", *cells(*result), "", ""] for file_type, result in peers.items()]
    losses = ["KL", "On prose", "On code", "After the first token", "Over the peer's", "The same, after it"]
    columns = zip(["Quantized with", "MB", *losses, "Seconds", "Peak MB"], *rows, strict=True)
    header, *rows = zip(*(column for column in columns if any(column[1:])))
    print_table(header, rows)


if __name__ == "__main__":
    main(CASES[sys.argv[1]])
