"""Random packed weights in every stored form."""

from dataclasses import replace

import torch

from anyshard.quant import PackedWeight, QuantFormat
from anyshard.spec.schemes import SCHEMES

# Bits, group size, and whether there are zero points; or a scheme and its bits.
FORMS = [
    *((bits, 32, False) for bits in (1, 2, 3, 4, 5, 6, 7, 8, 10)),
    *((bits, group_size, True) for bits, group_size in ((1, 64), (2, 16), (4, 128), (8, None))),
    (3, 16, False),
    (6, 16, False),
    (4, 96, False),
    *((name, bits) for name, scheme in SCHEMES.items() for bits in scheme.tables),
]


def random_weight(n, k, form=(4, 32, False), experts=None, **layout):
    """Even its padding is random. `layout` may give `lead`, `rotated` and `permuted`, which a scheme ignores."""
    if form[0] in SCHEMES:
        quant_format = QuantFormat.of_scheme(*form).sized(n, k)
    else:
        quant_format = replace(QuantFormat(n, k, *form), **layout)
    weight = PackedWeight.empty(quant_format, () if experts is None else (experts,))
    weight.codes.random_(-(2**31), 2**31)
    grid = weight.scales.random_(-(2**15), 2**15).view(torch.float16)[..., : quant_format.float_fields, :]
    grid.normal_(0, 2.0**-quant_format.level_bits / (64 if quant_format.has_factors else 1))
    if not quant_format.has_factors:
        grid[..., 1:, :].uniform_(0, 2**quant_format.bits)
    if quant_format.rotated:
        weight.column_scales.view(torch.bfloat16).log_normal_(-2, 1)
    if quant_format.permuted:
        weight.column_order.copy_(torch.rand(weight.column_order.shape).argsort())
    return weight


def moved(weight, device):
    return PackedWeight(weight.format, **{name: each.to(device) for name, each in weight.named_tensors.items()})
