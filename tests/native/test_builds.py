"""The kernels on their own: under sanitizers, and on the other architecture under qemu."""

import subprocess

import pytest

from anyshard.quant.engine import engines
from tests.native.builds import OTHER, program

pytestmark = pytest.mark.timeout(900)


def kernels_that_pass(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()


@pytest.mark.build("sanitized")
def test_under_address_and_undefined_behaviour_sanitizers():
    assert kernels_that_pass(program("sanitized")) == list(engines())


@pytest.mark.build("other")
def test_on_the_other_architecture():
    newer, older, kernel = ("max", "cortex-a53", "neon_dot") if OTHER == "aarch64" else ("Haswell", "Nehalem", "avx2")
    assert kernels_that_pass(f"qemu-{OTHER}", "-cpu", newer, program("other")) == [kernel, "portable"]
    assert kernels_that_pass(f"qemu-{OTHER}", "-cpu", older, program("other")) == ["portable"]
