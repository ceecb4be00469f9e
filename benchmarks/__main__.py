"""Runs the benchmarks, rewrites their tables in docs/benchmarks.md, and redraws the plots.

python -m benchmarks [NAME ...]    all of them by default, which takes hours; "plots" only redraws
"""

import re
import subprocess
import sys
from pathlib import Path

import torch

from anyshard._kernels import kernel_name, kernel_sets
from benchmarks import hosts, page, plots, quality

NAMES = (
    "generate",
    "methods",
    "engine",
    "speculation",
    "cache",
    "serving",
    "soak",
    "scaling",
    "startup",
    "loading",
    "mixture",
    "gguf_files",
    "linear",
    "rotation",
    "equal_bytes",
    "dispatch",
    "sharded_steps",
    "data_parallel",
    "training",
    "checkpoint",
    "endurance",
    "growth",
)
MODULES = {name: f"benchmarks.{name}" for name in NAMES} | {"sweep": "tests.opinfo.sweep"}
# The page has a table for each of these models, and of these cases.
MODULES |= {f"quality-{model}": f"benchmarks.quality {model}" for model in quality.CASES}
MODULES |= {f"hosts-{case}": f"benchmarks.hosts {case}" for case in hosts.CASES}
# Last, so that a run without the other tools' folders has done all else before it stops.
MODULES["foreign_types"] = "benchmarks.foreign_types"
# These depend so much on the instruction set that the page keeps a table for each.
PER_KERNEL = ("generate", "methods", "gguf_files", "linear")


def machine() -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["an unnamed CPU"]
    fastest = next(iter(kernel_sets()))
    forced = "" if kernel_name() == fastest else f" in place of `{fastest}`"
    return f"*{cpu[0]}, kernel `{kernel_name()}`{forced}, torch {torch.__version__.partition('+')[0]}.*"


def measure(name: str) -> None:
    done = subprocess.run([sys.executable, "-m", *MODULES[name].split()], stdout=subprocess.PIPE, text=True, check=True)
    print(done.stdout, flush=True)
    section, _, variant = name.partition("-")
    page.write(section, kernel_name() if name in PER_KERNEL else variant, f"{machine()}\n\n{done.stdout.strip()}")


def main(names: list[str]) -> None:
    if unknown := set(names) - {*MODULES, "plots"}:
        sys.exit(f"there is no benchmark named {min(unknown)}: choose from {', '.join(MODULES)}")
    try:
        for name in names or MODULES:
            if name != "plots":
                measure(name)
    finally:
        plots.draw()  # also after a failure, as the tables before it have changed


main(sys.argv[1:])
