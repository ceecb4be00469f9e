"""Which inputs some outputs of a convolution, a pooling or a resampling depend on, along one dim.

A window is chosen so that the op can run on it with its own padding and stride. The outputs near its ends are then
wrong, as they take the window's edge for the tensor's, and are cropped.
"""

from typing import NamedTuple

from anyshard.tensor.rules.call import Call

# How many neighbours each kind of resampling reads on either side.
_MARGINS = {"nearest": 0, "linear": 1, "bicubic": 2}


class Window(NamedTuple):
    inputs: range
    # Those of the whole op that the op gives when it runs on these inputs alone.
    outputs: range


class Sliding(NamedTuple):
    """Each output reads `extent` neighbours, and the next one's lie `stride` further."""

    stride: int
    padding: int
    extent: int
    rounds_up: bool = False

    def window(self, wanted: range, size: int) -> Window:
        stop = (wanted.stop - 1) * self.stride - self.padding + self.extent
        stop = min(max(stop, self.extent), size)
        start = min(wanted.start * self.stride - self.padding, stop - self.extent)
        first_output = max(start, 0) // self.stride
        inputs = range(first_output * self.stride, stop)
        return Window(inputs, range(first_output, first_output + self._count_outputs(len(inputs))))

    def _count_outputs(self, size: int) -> int:
        spare = self.stride - 1 if self.rounds_up else 0
        count = (size + 2 * self.padding - self.extent + spare) // self.stride + 1
        last_starts_in_padding = self.rounds_up and (count - 1) * self.stride >= size + self.padding
        return count - 1 if last_starts_in_padding else count


class Spreading(NamedTuple):
    """Each input adds to `extent` neighbours, as in a transposed convolution."""

    stride: int
    padding: int
    extent: int
    output_padding: int

    def window(self, wanted: range, size: int) -> Window:
        first_to_add = -((self.extent - 1 - self.padding - wanted.start) // self.stride)
        start = max(min(first_to_add, wanted.start // self.stride, size - 1), 0)
        stop = min((wanted.stop + 2 * self.padding) // self.stride + 2, size)
        outputs_stop = (stop - 1) * self.stride - 2 * self.padding + self.extent + self.output_padding
        return Window(range(start, stop), range(start * self.stride, outputs_stop))


class Upsampling(NamedTuple):
    factor: int
    margin: int

    def window(self, wanted: range, size: int) -> Window:
        start = max(wanted.start // self.factor - self.margin, 0)
        stop = min((wanted.stop - 1) // self.factor + 1 + self.margin, size)
        return Window(range(start, stop), range(start * self.factor, stop * self.factor))


Geometry = Sliding | Spreading | Upsampling


def geometry_of(call: Call, nth: int, input_size: int, output_size: int) -> Geometry | None:
    """That of the op's nth spatial dim, or None if windows cannot give its exact result."""

    def option(name: str, default: int = 1) -> int:
        values = call.get(name)
        return values[nth % len(values)] if values else default

    if call.name.startswith("convolution"):
        extent = option("dilation") * (call["weight"].shape[2 + nth] - 1) + 1
        if call["transposed"]:
            return Spreading(option("stride"), option("padding"), extent, option("output_padding"))
        return Sliding(option("stride"), option("padding"), extent)
    if call.name.startswith(("avg_pool", "max_pool")):
        kernel = option("kernel_size")
        extent = option("dilation") * (kernel - 1) + 1
        return Sliding(option("stride", kernel), option("padding", 0), extent, call["ceil_mode"])
    if "upsample" in call.name and "_aa" not in call.name and not call.get("align_corners"):
        factor, remainder = divmod(output_size, input_size)
        scale = [value for name, value in call.arguments.items() if name.startswith("scales")][nth]
        # With any other factor, torch rounds an output's position in a way that depends on its index.
        if not remainder and factor.bit_count() == 1 and scale in (None, factor):
            return Upsampling(factor, next(margin for kind, margin in _MARGINS.items() if kind in call.name))
    return None
