"""A seeded part of the OpInfo sweep. `python -m tests.opinfo.sweep` runs all of it."""

import random

import pytest

from tests.opinfo.samples import operators
from tests.opinfo.sweep import Sweep

MODES = ("gradients", "awkward")
NEED_IMPLICIT_REPLICATION = ("masked.var", "masked.std")  # with no mask, their Python code makes a plain tensor


@pytest.mark.parametrize(
    ("mode", "ops"), [("awkward", 75), *(pytest.param(mode, 150, marks=pytest.mark.slow) for mode in MODES)]
)
@pytest.mark.filterwarnings("ignore")
def test_a_seeded_part_of_the_sweep(mode, ops):
    verdicts = list(Sweep(mode).run(random.Random(mode).sample(operators(), ops), count=2))
    assert len(verdicts) > 0.8 * ops
    for name, outcome, reason in verdicts:
        is_refused = name in NEED_IMPLICIT_REPLICATION and outcome == "raises" and "got a plain tensor" in reason
        assert outcome.startswith("right") or is_refused, (name, outcome, reason)


@pytest.mark.parametrize(("backend", "ops"), [("aot_eager", 60), ("inductor", 20)])
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_seeded_part_of_the_sweep_compiled(backend, ops):
    verdicts = list(Sweep("compiled", 200, backend).run(random.Random(0).sample(operators(), ops), count=1))
    assert len(verdicts) > 0.7 * ops
    assert not [each for each in verdicts if not each[1].startswith("right") and "cannot trace" not in each[2]]
