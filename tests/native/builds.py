"""Builds of the C++ in which warnings are errors. They take minutes, so they run beside the other tests."""

import functools
import os
import platform
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import nanobind

from tests.paths import ROOT

OTHER = "aarch64" if platform.machine() == "x86_64" else "x86_64"
_SANITIZERS = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope"
_SANITIZERS += " --param asan-instrumentation-with-call-threshold=0"
_MODULE = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
_OPTIONS = {
    "sanitized": [f"-DCMAKE_CXX_FLAGS={_SANITIZERS}", *_MODULE],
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


@functools.cache
def start(name):
    (folder := ROOT / "build" / name).mkdir(parents=True, exist_ok=True)
    steps = ["-S", str(ROOT), "-B", ".", *_COMMON, *_OPTIONS[name]], ["--build", ".", "-j", "2"]
    script = " && ".join(shlex.join(["nice", "-n", "19", "cmake", *step]) for step in steps)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with open(folder / "log", "w") as log:
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log, "process_group": 0}
        _started.append(subprocess.Popen(script, shell=True, stdin=subprocess.DEVNULL, **options))
    return _started[-1]


def finished(name):
    folder = ROOT / "build" / name
    assert start(name).wait() == 0, (folder / "log").read_text()
    return folder


def program(name):
    return finished(name) / "check_kernels"


def stop():
    for process in _started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
