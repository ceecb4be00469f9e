"""The ways to store a weight beside uniform codes with a plain scale for each group.

docs/quantization.md describes them. Stored weights name their scheme, so an entry here must never change.
"""

from collections.abc import Mapping
from typing import NamedTuple

WIDE_GROUP = 128  # columns that are rotated together, and share one scale of weights and one of activations
FACTOR_GROUP = 256  # columns that share a float16 scale, of which each span of them has a whole multiple
TRELLIS, UNIFORM = "trellis", "uniform"


class Scheme(NamedTuple):
    tables: Mapping[int, tuple[int, ...]]  # for each width, its codes' levels. With none, a code is its own level.
    level_bits: int | None  # None for the codes' own
    group_size: int
    span: int  # the columns that one integer sum covers
    has_minimums: bool = False

    @property
    def is_wide(self) -> bool:
        return self.span == WIDE_GROUP


def _of_factors(bits: int, span: int, has_minimums: bool = False) -> Scheme:
    return Scheme({bits: ()}, None, FACTOR_GROUP, span, has_minimums)


def _of_table(values: tuple[int, ...], level_bits: int, span: int = 32, group_size: int = FACTOR_GROUP) -> Scheme:
    """The values have their signs. Zeros fill the table."""
    bits = (len(values) - 1).bit_length()
    levels = tuple(value + 2 ** (level_bits - 1) for value in values + (0,) * (2**bits - len(values)))
    return Scheme({bits: levels}, level_bits, group_size, span)


def _with_signs(*magnitudes: int) -> tuple[int, ...]:
    return (*(-each for each in reversed(magnitudes)), *magnitudes)


# Each was fitted to a Gaussian, by moving one level at a time while that lowered the error. The Gaussians'
# widths are in csrc/kernels/matmul/trellis.h.
_TRELLIS_TABLES = {
    2: (0, 21, 35, 50),
    3: (0, 15, 22, 28, 33, 38, 44, 54),
    4: (0, 11, 16, 19, 22, 25, 28, 30, 32, 34, 36, 39, 42, 45, 49, 56),
    5: (1, 9, 13, 15, 17, 19, 21, 22, 23, 25, 26, 27, 28, 29, 30, 31,
        32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 43, 45, 47, 49, 52, 57),
}  # fmt: skip
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

SCHEMES = {
    TRELLIS: Scheme(_TRELLIS_TABLES, 6, WIDE_GROUP, WIDE_GROUP),
    UNIFORM: Scheme(dict.fromkeys(range(2, 9), ()), None, WIDE_GROUP, WIDE_GROUP),
    # These hold llama.cpp's types of the same names.
    "q2_k": _of_factors(2, span=16, has_minimums=True),
    "q3_k": _of_factors(3, span=16),
    "q4_k": _of_factors(4, span=32, has_minimums=True),
    "q5_k": _of_factors(5, span=32, has_minimums=True),
    "q6_k": _of_factors(6, span=16),
    "iq1_s": _of_table(_with_signs(1, 7, 9), 7),
    "iq1_m": _of_table(_with_signs(1, 7, 9), 7, span=16),
    "iq2_xxs": _of_table(_with_signs(8, 25, 43), 7),
    "iq2_xs": _of_table(_with_signs(8, 25, 43), 7, span=16),
    "iq3_xxs": _of_table(_with_signs(2, 6, 10, 14, 18, 22, 26, 31), 6),
    "iq3_s": _of_table(_with_signs(1, 3, 5, 7, 9, 11, 13, 15), 6),
    "iq4_xs": _of_table(_IQ4, 8),
    "iq4_nl": _of_table(_IQ4, 8, group_size=32),
    "mxfp4": _of_table((0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), 5, group_size=32),
}
