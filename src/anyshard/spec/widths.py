"""How many bits each matrix of a model gets, and in which format."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Final, Literal

from anyshard.spec.quant_format import BLOCK, PANEL, QuantFormat
from anyshard.spec.schemes import SCHEMES, TRELLIS, UNIFORM, WIDE_GROUP

DEFAULT_BITS = 4
AUTO: Final = "auto"

GroupSize = int | Literal["auto"] | None  # None for one group in each channel


def check_method(method: str | None, bits: int | None, group_size: GroupSize, zero_point: bool = False) -> None:
    """Raises unless these settings go together."""
    if method not in (None, TRELLIS, UNIFORM):
        raise ValueError(f'method must be "{TRELLIS}", "{UNIFORM}" or None, not {method!r}')
    QuantFormat.unsized(8 if bits is None else bits, BLOCK if group_size == AUTO else group_size)
    widths = SCHEMES[TRELLIS].tables
    if method == TRELLIS and bits not in (None, *widths):
        raise ValueError(f'trellis codes have {min(widths)} to {max(widths)} bits: for {bits}, use "uniform"')
    if method == TRELLIS and (zero_point or group_size not in (AUTO, WIDE_GROUP)):
        raise ValueError(f"trellis codes have groups of {WIDE_GROUP} and no zero points: leave those settings out")


def format_for(method: str | None, bits: int, group_size: GroupSize, zero_point: bool = False) -> QuantFormat:
    """An unsized format. A method gives wide groups, with uniform codes at the widths that have no trellis."""
    if method and group_size in (AUTO, WIDE_GROUP) and not zero_point:
        for name in (method, UNIFORM):
            if bits in SCHEMES[name].tables:
                return QuantFormat.of_scheme(name, bits)
    return QuantFormat.unsized(bits, BLOCK if group_size == AUTO else group_size, zero_point)


@dataclass(frozen=True)
class Widths:
    """What a caller asks of quantizing. With neither `bits` nor `size`, the weights stay as they are stored."""

    bits: int | None = None
    group_size: GroupSize = AUTO
    layer_bits: Mapping[str, int] = field(default_factory=dict)
    size: int | None = None  # the most bytes that all weights may take, in place of `bits`
    method: str | None = None

    def __post_init__(self) -> None:
        if self.bits is not None and self.size is not None:
            raise ValueError("give bits or a size, not both: a size chooses the bits")
        check_layer_bits(self.layer_bits)
        if self.quantizes or self.method is not None:
            check_method(self.method, self.bits, self.group_size)

    @property
    def quantizes(self) -> bool:
        return self.bits is not None or self.size is not None

    @property
    def chooses_method(self) -> bool:
        return self.method is None and self.group_size == AUTO

    def format_at(self, bits: int, inputs: int = WIDE_GROUP) -> QuantFormat:
        """That of a matrix of this many columns. A few lose more bytes to a wide group's padding than they save."""
        asked = replace(format_for(self.method, bits, self.group_size), rotated=True)
        if not self.chooses_method:
            return asked
        return min(format_for(TRELLIS, bits, AUTO), asked, key=lambda each: each.sized(PANEL, inputs).nbytes)

    def unrotated(self, quant_format: QuantFormat) -> QuantFormat:
        """What takes this format's place for weights that lie on a grid already. Under a size, it is no larger."""
        group_size = BLOCK if quant_format.is_wide and self.size is None else quant_format.group_size
        return QuantFormat.unsized(quant_format.bits, group_size)

    def accepts(self, stored: QuantFormat) -> bool:
        """Whether a model that is mostly stored in this format is what was asked for, but for `layer_bits`."""
        has_groups = self.group_size in (AUTO, BLOCK, stored.group_size)  # programs pass 32 for any stored model
        if stored.is_wide:
            has_groups = self.group_size == AUTO or (self.group_size == WIDE_GROUP and self.method is not None)
        has_method = self.method in (None, TRELLIS if stored.scheme == TRELLIS else UNIFORM)
        return self.bits in (None, stored.bits) and self.size is None and has_groups and has_method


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
