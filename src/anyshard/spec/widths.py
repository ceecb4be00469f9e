"""How many bits each matrix of a model gets."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from anyshard.spec.quant_format import QuantFormat

DEFAULT_BITS, DEFAULT_GROUP_SIZE = 4, 32


@dataclass(frozen=True)
class Widths:
    """What a caller asks of quantizing. With neither `bits` nor `size`, the weights stay as they are stored."""

    bits: int | None = None
    group_size: int | None = DEFAULT_GROUP_SIZE
    layer_bits: Mapping[str, int] = field(default_factory=dict)
    size: int | None = None  # the most bytes that all weights may take, in place of `bits`

    def __post_init__(self) -> None:
        if self.bits is not None and self.size is not None:
            raise ValueError("give bits or a size, not both: a size chooses the bits")
        check_layer_bits(self.layer_bits)
        if self.quantizes:
            QuantFormat.unsized(8 if self.bits is None else self.bits, self.group_size)

    @property
    def quantizes(self) -> bool:
        return self.bits is not None or self.size is not None

    def format_at(self, bits: int) -> QuantFormat:
        return replace(QuantFormat.unsized(bits, self.group_size), rotated=True)


@dataclass(frozen=True)
class Calibration:
    """What to calibrate on."""

    text: str | None = None  # None for one that the model writes
    tokens: int = 8192


def check_layer_bits(layer_bits: Mapping[str, int]) -> None:
    if not isinstance(layer_bits, Mapping) or not all(isinstance(pattern, str) for pattern in layer_bits):
        raise TypeError(f'layer_bits must map names to widths, as in {{"*.down_proj": 8}}, and not be {layer_bits!r}')
    for bits in layer_bits.values():
        QuantFormat.unsized(bits, None)


def bits_by_pattern(names: Collection[str], layer_bits: Mapping[str, int]) -> dict[str, int]:
    """The width of each name that a pattern fits. The first one counts."""
    found: dict[str, int] = {}
    for pattern, bits in layer_bits.items():
        fitting = [name for name in names if fnmatchcase(name, pattern)]
        if not fitting:
            raise ValueError(
                f"no layer to quantize is named {pattern!r}. A pattern fits whole names, as '*.down_proj' does"
            )
        found = dict.fromkeys(fitting, bits) | found
    return found


def describe_widths(formats: Mapping[str, QuantFormat]) -> str:
    widths = sorted({each.bits for each in formats.values()})
    if not widths:
        return "float"
    return f"{widths[0]} bits" if len(widths) == 1 else f"{widths[0]} to {widths[-1]} bits"
