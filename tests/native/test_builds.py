"""All the C++ under sanitizers and with Clang, and the kernels on the other architecture under qemu."""

import os
import subprocess
import sys

import pytest

from anyshard._kernels import kernel_sets
from tests.native.builds import BEST_KERNELS, NEWER_CPU, OLDER_CPU, OTHER, digests, finished
from tests.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.mark.build("sanitized")
def test_under_address_and_undefined_behaviour_sanitizers():
    assert set(digests("sanitized")) == {*BEST_KERNELS, "portable"}


WITH_MODULE = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("anyshard._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from anyshard import _kernels
assert _kernels.KernelSet is sys.modules[spec.name].KernelSet
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.build("sanitized")
def test_the_bindings_the_decoder_and_the_channel_under_sanitizers():
    (module,) = finished("sanitized").glob("_native*.so")
    # Python itself links neither, and the sanitizer must see exceptions being thrown.
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    tests = [f"tests/native/test_{name}.py" for name in ("matmul", "decoder", "blocks", "buffers", "pool", "channel")]
    command = [sys.executable, "-c", WITH_MODULE, module, "-qs", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_same_bits(found):
    """The portable kernels have no fused multiply-add, and so round twice where the others round once."""
    assert len({digest for name, digest in found.items() if name != "portable"}) == 1, found


@pytest.mark.build("emulated")
def test_the_widest_vectors_give_the_same_bits():
    assert_same_bits(digests("emulated"))


@pytest.mark.build("sanitized")
@pytest.mark.build("other")
def test_on_the_other_architecture():
    theirs = digests("other", NEWER_CPU)
    assert list(theirs) == [*(["neon_i8mm", "neon_dot"] if OTHER == "aarch64" else ["avx2"]), "portable"]
    assert_same_bits(theirs | digests("sanitized"))
    assert list(digests("other", OLDER_CPU)) == ["portable"]


@pytest.mark.build("clang")
def test_with_clang():
    assert list(digests("clang")) == list(kernel_sets())
    assert_same_bits(digests("clang"))
