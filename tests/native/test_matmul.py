"""The checks at the door of the matmul kernels."""

import io
from functools import partial

import pytest
import torch
from torch import nn

import anyshard as ash
from anyshard import _native
from anyshard._kernels import kernel_set, kernel_sets
from anyshard.quant import native_format, packed_weight
from tests.native.spoiled import freed, spoiled
from tests.quant.layers import quantized

SIZES = {"n": 19, "k": 70, "lead": 0, "bits": 4, "group_blocks": 1, "zero_point": False}


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return quantized(nn.Linear(70, 19)).requires_grad_(False)


def refuses_each_spoiled_tensor(call, tensors):
    call(**tensors)
    for name, tensor in tensors.items():
        for bad in spoiled(tensor):
            with pytest.raises((TypeError, ValueError)):
                call(**tensors | {name: bad})


def test_multiply_checks_every_tensor(layer):
    quant_format, codes, scales, column_scales, _ = packed_weight(layer)
    tensors = {"x": torch.randn(3, 70), "codes": codes, "scales": scales, "bias": layer.bias, "out": torch.zeros(3, 19)}
    tensors["column_scales"] = column_scales
    refuses_each_spoiled_tensor(lambda **given: kernel_set().multiply(native_format(quant_format), **given), tensors)
    assert tensors["out"].equal(layer(tensors["x"]))


def test_the_grouped_product_checks_every_tensor(layer):
    quant_format, codes, scales, column_scales, _ = packed_weight(layer)
    tensors = {"x": torch.randn(3, 70), "codes": torch.stack([codes] * 2), "scales": torch.stack([scales] * 2)}
    tensors |= {"rows": torch.tensor([2, 0]), "experts": torch.tensor([0, 1]), "out": torch.zeros(2, 19)}
    tensors["column_scales"] = torch.stack([column_scales] * 2)
    refuses_each_spoiled_tensor(partial(kernel_set().multiply_grouped, native_format(quant_format)), tensors)
    torch.testing.assert_close(tensors["out"] + layer.bias, layer(tensors["x"])[[2, 0]])


def test_packing_checks_every_tensor(layer):
    tensors = {"quads": torch.zeros(19, 3, 8, dtype=torch.int32), "codes": layer.codes}
    refuses_each_spoiled_tensor(partial(kernel_set().pack, _native.Format(**SIZES)), tensors)


def test_decoding_checks_every_tensor_and_its_blocks(layer):
    tensors = {"codes": layer.codes, "scales": layer.scales, "out": torch.zeros(64, 32)}
    decode = partial(kernel_set().decode, _native.Format(**SIZES))
    refuses_each_spoiled_tensor(partial(decode, first_block=1), tensors)
    for first_block in (-1, 2, 2**63 - 1):
        with pytest.raises(ValueError, match="does not have those blocks"):
            decode(first_block=first_block, **tensors)


def test_a_column_order_cannot_read_outside_the_input(layer):
    order = torch.tensor([-1, 70, 2**31 - 1, -(2**31), 10**6] * 14, dtype=torch.int32)
    tensors = {"x": torch.randn(3, 70), "codes": layer.codes, "scales": layer.scales, "column_order": order}
    out = torch.ones(3, 19)
    refuses_each_spoiled_tensor(partial(kernel_set().multiply, _native.Format(**SIZES), bias=None, out=out), tensors)
    assert not out.any()


@pytest.mark.parametrize("changes", [{"bits": 9}, {"bits": 10, "zero_point": True}, {"has_half_groups": True}])
def test_a_form_with_no_kernel_is_refused(changes):
    with pytest.raises(ValueError, match="bits"):
        _native.Format(**SIZES | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lead": 32}, "cannot be divided"),
        ({"group_blocks": 2}, "another size"),
        ({"table": [0] * 15}, "one level"),
        ({"table": [0] * 64}, "one level"),
        ({"table": [64] * 16}, "too large"),
    ],
)
def test_a_trellis_is_checked(changes, message):
    trellis = {"group_blocks": 4, "is_wide": True, "is_trellis": True, "level_bits": 6, "table": [0] * 16}
    _native.Format(**SIZES | trellis)
    with pytest.raises(ValueError, match=message):
        _native.Format(**SIZES | trellis | changes)


@pytest.mark.parametrize("step", ["fit", "encode"])
def test_quantizing_checks_every_tensor(step, layer):
    tensors = {"weights": torch.randn(2, 70, 16), "scales": torch.ones(2, 3, 1, 16), "codes": layer.codes}
    refuses_each_spoiled_tensor(lambda **given: getattr(kernel_set(), step)(_native.Format(**SIZES), **given), tensors)


def test_rotating_and_error_feedback_check_every_tensor(layer):
    native = _native.Format(**SIZES)
    tensors = {"weights": torch.randn(2, 96, 16), "column_scales": layer.column_scales}
    refuses_each_spoiled_tensor(partial(kernel_set().rotate, native), tensors)
    tensors = {name: torch.randn(2, 70, 16) for name in ("weights", "targets", "rounded")}
    tensors |= {"shares": torch.eye(70), "costs": torch.ones(70), "scales": torch.zeros(2, 16)}
    tensors["codes"], one_group = (
        torch.zeros(2, 70, 16, dtype=torch.int32),
        _native.Format(**SIZES | {"group_blocks": 3}),
    )
    refuses_each_spoiled_tensor(partial(kernel_set().feed_back, one_group, trials=2), tensors)


@pytest.mark.parametrize("field", ["n", "k", "lead", "bits", "group_blocks"])
@pytest.mark.parametrize("value", [-(2**63), -1, 9 * 32, 2**31, 2**56, 2**63 - 1, 2**64])
def test_a_format_that_does_not_describe_the_tensors(field, value, layer):
    with pytest.raises((TypeError, ValueError)):
        native = _native.Format(**SIZES | {field: value})
        kernel_set().multiply(native, torch.ones(70), layer.codes, layer.scales, None, torch.empty(19))


def test_a_group_may_be_far_longer_than_a_row():
    linear, x = nn.Linear(70, 19), torch.randn(2, 70)
    huge, whole = (ash.QuantizedLinear.from_linear(linear, 4, size) for size in (2**62, None))
    assert huge(x).equal(whole(x))


@pytest.mark.parametrize("name", ["codes", "scales", "column_scales", "bias"])
def test_a_layer_with_freed_storage_raises(name, layer):
    getattr(layer, name).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name.replace('_', ' ')} .*freed"):
        layer(torch.ones(70))


def test_an_input_with_freed_storage_raises(layer):
    for x in (freed(torch.ones(70)), freed(torch.ones(70, 3).T), freed(torch.ones(70).half(), 8)):
        with pytest.raises(ValueError, match="freed"):
            layer(x)
        with pytest.raises(ValueError, match="freed"):
            ash.save(x, io.BytesIO())


def test_quantizing_and_dequantizing_freed_storage_raises(layer):
    linear = nn.Linear(70, 19)
    linear.weight.untyped_storage().resize_(0)
    layer.codes.untyped_storage().resize_(0)
    for attempt in (lambda: ash.QuantizedLinear.from_linear(linear), layer.dequantize):
        with pytest.raises(ValueError, match="freed"):
            attempt()


def test_the_thread_pool_comes_from_a_loaded_libtorch():
    with pytest.raises(RuntimeError, match="no torch_parallel_for"):
        _native.load_kernel_sets("libc.so.6")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", kernel_sets())
def test_a_product_with_16_bit_weights_is_not_rounded(name, dtype):
    torch.manual_seed(0)
    for k in (1, 7, 16, 64, 203):
        x, weight, out = torch.randn(3, k), torch.randn(5, k).to(dtype), torch.empty(3, 5)
        weight[:3, 0] = torch.tensor([torch.inf, torch.nan, 1e-6])
        multiply = partial(kernel_sets()[name].multiply_wide, is_bfloat16=dtype is torch.bfloat16)
        multiply(x=x, weight=weight.view(torch.int16), out=out)
        torch.testing.assert_close(out, (x.double() @ weight.double().T).float(), equal_nan=True)
    refuses_each_spoiled_tensor(multiply, {"x": x, "weight": weight.view(torch.int16), "out": out})
