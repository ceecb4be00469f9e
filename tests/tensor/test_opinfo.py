"""A seeded part of the OpInfo sweep. `python -m tests.opinfo.sweep` runs all of it."""

import random

import pytest

from tests.opinfo.samples import operators
from tests.opinfo.sweep import Sweep

MODES = ("gradients", "awkward")


@pytest.mark.parametrize(
    ("mode", "ops"), [("awkward", 75), *(pytest.param(mode, 150, marks=pytest.mark.slow) for mode in MODES)]
)
@pytest.mark.filterwarnings("ignore")
def test_a_seeded_part_of_the_sweep(mode, ops):
    verdicts = list(Sweep(mode).run(random.Random(mode).sample(operators(), ops), count=2))
    assert len(verdicts) > 0.8 * ops
    assert not [verdict for verdict in verdicts if not verdict[1].startswith("right")]
