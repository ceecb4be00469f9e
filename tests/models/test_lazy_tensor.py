"""Any part of a converted weight, against torch's own ops on the whole."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.tensor import take_box

STORED = list(torch.arange(3 * 12 * 10.0).view(3, 12, 10))
CONVERSIONS = {
    "stack and merge": lambda a, b, c: torch.cat([torch.stack([a, b]), torch.stack([c, a])], dim=1),
    "transpose": lambda a, b, c: torch.stack([a, b, c], dim=0).transpose(1, 2).contiguous(),
    "chunk": lambda a, b, c: torch.chunk(a, 5, dim=0)[1],
    "split": lambda a, b, c: torch.split(torch.cat([a, b], dim=-1), [3, 12, 5], dim=1)[1],
    "reorder rotary pairs": lambda a, b, c: a.view(2, 3, 2, 10).transpose(1, 2).reshape(12, 10),
    "slice": lambda a, b, c: a[2:-1, :7].unsqueeze(-1).unflatten(0, (3, -1)),
}


def lazy(tensor, sizes_read):
    def read(box, out):
        sizes_read.append(out.numel())
        out.copy_(take_box(tensor, box))

    return LazyTensor(tensor.shape, tensor.dtype, read)


def ranges_within(size):
    edges = st.lists(st.integers(0, size), unique=True, max_size=5).map(sorted)
    return edges.map(lambda each: list(zip(each[::2], each[1::2])) or [(0, size)])


@pytest.mark.parametrize("name", CONVERSIONS)
@settings(max_examples=30)
@given(data=st.data())
def test_any_box_holds_what_torch_gives(name, data):
    expected, converted = CONVERSIONS[name](*STORED), CONVERSIONS[name](*(lazy(each, []) for each in STORED))
    box = [data.draw(ranges_within(size)) for size in expected.shape]
    part = torch.full_like(take_box(expected, box), -1, dtype=torch.float64)
    converted.read(box, part)
    assert converted.shape == expected.shape and part.equal(take_box(expected, box).double())


def test_only_the_box_is_read():
    sizes_read = []
    merged = CONVERSIONS["stack and merge"](*(lazy(each, sizes_read) for each in STORED))
    assert not sizes_read
    merged.read([[(1, 2)], [(10, 14)], [(0, 5)]], torch.empty(1, 4, 5))
    assert sizes_read == [10, 10]
