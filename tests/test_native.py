"""The kernels on their own: under sanitizers, and on the other architecture under qemu."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from anyshard.quant.engine import engines

pytestmark = pytest.mark.timeout(900)
ROOT = Path(__file__).parent.parent
OTHER = "aarch64" if platform.machine() == "x86_64" else "x86_64"


def build(name, *options):
    folder = ROOT / "build" / name
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for arguments in (["-S", ROOT, "-B", folder, "-GNinja", *options], ["--build", folder, "-j", "2"]):
        done = subprocess.run(["cmake", *arguments], capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder / "check_kernels"


def kernels_that_pass(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()


def test_under_address_and_undefined_behaviour_sanitizers():
    flags = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope"
    flags += " --param=asan-instrumentation-with-call-threshold=0"  # the same checks, and quicker to build
    assert kernels_that_pass(build("sanitized", f"-DCMAKE_CXX_FLAGS={flags}")) == list(engines())


def test_on_the_other_architecture():
    system = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        f"-DCMAKE_SYSTEM_PROCESSOR={OTHER}",
        f"-DCMAKE_CXX_COMPILER={OTHER}-linux-gnu-g++",
    ]
    program = build(OTHER, *system, "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_EXE_LINKER_FLAGS=-static")
    newer, older = ("max", "cortex-a53") if OTHER == "aarch64" else ("Haswell", "Nehalem")
    assert kernels_that_pass(f"qemu-{OTHER}", "-cpu", newer, program) == [
        "neon_dot" if OTHER == "aarch64" else "avx2",
        "portable",
    ]
    assert kernels_that_pass(f"qemu-{OTHER}", "-cpu", older, program) == ["portable"]
