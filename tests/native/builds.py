"""Builds of the C++ in which warnings are errors, and runs of their `check_kernels`.

They take minutes, so they run beside the other tests, on whatever time those leave idle.
"""

import functools
import os
import platform
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import nanobind

from anyshard._kernels import kernel_sets
from tests.paths import ROOT

OTHER = "aarch64" if platform.machine() == "x86_64" else "x86_64"
# Two CPUs for qemu: one with the architecture's SIMD kernels, and one without.
NEWER_CPU, OLDER_CPU = ("max", "cortex-a53") if OTHER == "aarch64" else ("Haswell", "Nehalem")
# The kernel sets of this CPU's best instruction set. AVX-512's file has two, and is named for the plain one.
BEST_KERNELS = sorted(name for name in kernel_sets() if name.startswith("avx512")) or [next(iter(kernel_sets()))]
_SANITIZERS = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope"
_SANITIZERS += " --param asan-instrumentation-with-call-threshold=0"
_MODULE = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
_OPTIONS = {
    # Each instruction set takes minutes under the sanitizers, and all share one template.
    "sanitized": [f"-DCMAKE_CXX_FLAGS={_SANITIZERS}", f"-DANYSHARD_ONLY_ISA={BEST_KERNELS[0]}", *_MODULE],
    "clang": ["-DCMAKE_CXX_COMPILER=clang++", "-DCMAKE_CXX_FLAGS=-O0", *_MODULE],
    "emulated": ["-DANYSHARD_MODULE=OFF", "-DANYSHARD_EMULATED_KERNELS=ON", "-DCMAKE_CXX_FLAGS=-Og"],
    "other": [
        "-DANYSHARD_MODULE=OFF",
        "-DCMAKE_SYSTEM_NAME=Linux",
        f"-DCMAKE_SYSTEM_PROCESSOR={OTHER}",
        f"-DCMAKE_CXX_COMPILER={OTHER}-linux-gnu-g++",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ],
}
_COMMON = ["-GNinja", "-DANYSHARD_CHECKS=ON", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"]
_started = []


def _script(name):
    steps = [
        shlex.join(["cmake", "-S", str(ROOT), "-B", ".", *_COMMON, *_OPTIONS[name]]),
        "flock ../lock cmake --build . -j 2",  # one build at a time, as each takes gigabytes
    ]
    if name == "other":
        steps += [f"qemu-{OTHER} -cpu {cpu} ./check_kernels > {cpu}.digests" for cpu in (NEWER_CPU, OLDER_CPU)]
    else:
        steps.append("./check_kernels > native.digests")
    return "rm -f *.digests && " + " && ".join(f"chrt --idle 0 {step}" for step in steps)


@functools.cache
def start(name):
    (folder := ROOT / "build" / name).mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with open(folder / "log", "w") as log:
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log, "process_group": 0}
        _started.append(subprocess.Popen(_script(name), shell=True, stdin=subprocess.DEVNULL, **options))
    return _started[-1]


def finished(name):
    folder = ROOT / "build" / name
    assert start(name).wait() == 0, "".join(file.read_text() for file in (folder / "log", *folder.glob("*.digests")))
    return folder


def digests(name, cpu="native"):
    """For each kernel set that has passed its checks, a digest of a decoder's results."""
    return dict(map(str.split, (finished(name) / f"{cpu}.digests").read_text().splitlines()))


def stop():
    for process in _started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
