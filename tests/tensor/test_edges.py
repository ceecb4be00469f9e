"""Cases in which a local kernel alone would go wrong, or raise on only some ranks."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import anyshard as ash
from tests.ranks import on
from tests.tensor.test_ops import sharded


def aten_op(name):
    return getattr(torch.ops.aten, name)


def apart(values, dtype=None):
    return sharded(torch.tensor(values, dtype=dtype), 0, (2, 0, 1))


@on(3)
def test_large_addends_that_cancel():
    assert apart([256, 1, -256], torch.bfloat16).dot(apart([1, 1, 1], torch.bfloat16)).item() == 1
    assert (apart([6e4, 0, -6e4], torch.float16)[None] @ apart([2, 2, 2], torch.float16)[:, None]).item() == 0
    assert (apart([1e30, 0, -1e30]).sum() * 1e10).item() == 0


@on(3)
def test_an_input_may_overlap_the_destination():
    x = sharded(dense := torch.arange(1.0, 10).view(3, 3), 0, (2, 0, 1))
    x[:, :2] = x[:, 1:]
    x /= x[:, :1]
    assert x.full_tensor().equal(dense[:, [1, 2, 2]] / dense[:, 1:2])


@on(3)
def test_errors_reach_every_rank_with_one_class():
    x, matrices = apart([1.0, 2, 3]), torch.ones(3, 2, 2)
    matrices[2] = float("nan")
    for kind, message, attempt in (
        (RuntimeError, "smaller than num_classes", lambda: functional.one_hot(apart([0, 1, 5]), 3)),
        (RuntimeError, "non-negative", lambda: functional.one_hot(apart([0, 1, -1]))),
        (RuntimeError, "expanded", lambda: x[:, None].expand(3, 2).add_(1)),
        (RuntimeError, "is a view", lambda: torch.add(x, 1, out=x.clone()[:0])),
        (RuntimeError, "no memory of its own", x.share_memory_),
        (RuntimeError, "no memory of its own", lambda: x.apply_(abs)),
        (RuntimeError, "no memory of its own", lambda: torch.from_dlpack(x)),
        (torch.linalg.LinAlgError, "svd", lambda: torch.linalg.svdvals(sharded(matrices, 0, (2, 0, 1)))),
    ):
        with pytest.raises(kind, match=message):
            attempt()
    assert (x + x.new_tensor([3, 2, 1])).tolist() == [4] * 3


@pytest.mark.parametrize("change", [("t_",), ("transpose_", 0, 1), ("swapdims_", 1, 0), ("unsqueeze_", 0)])
@on(3)
def test_a_view_outlives_a_change_to_the_shape_of_its_base(change):
    x = apart([[1.0, 2, 3]] * 3).requires_grad_()
    h = x * 1
    row = h[0]
    assert getattr(h, change[0])(*change[1:]) is h
    row.sum().backward()
    assert x.grad.tolist() == [[1, 1, 1], [0, 0, 0], [0, 0, 0]]


@on(3)
def test_a_leaf_changes_shape_only_if_it_has_no_views():
    x = apart([[1.0, 2]] * 3).requires_grad_()
    row = x[0]
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="has views"):
            x.t_()
        del row
        assert x.t_().shape == (2, 3)


@on(3)
def test_writes_that_torch_allows():
    integers, x = apart([[0] * 5] * 3), apart([1.0, 2, 3.5]).requires_grad_()
    integers[:, 3] = x.sum()
    assert integers.tolist() == [[0, 0, 0, 6, 0]] * 3
    assert apart([[]] * 3).index_fill_(0, apart([0, 1, 7]), 1.0).shape == (3, 0)


@on(3)
def test_a_transformer_encoder_acts_as_it_does_without_nested_tensors():
    torch.manual_seed(0)
    layer, mesh = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), ash.init()
    dense, model = (
        nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval(),
        nn.TransformerEncoder(layer, 1).eval(),
    )
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, ash.distribute(parameter, mesh, [ash.Replicate()]))
    x, mask = torch.randn(3, 4, 8), torch.arange(4) >= torch.tensor([[4], [2], [1]])
    with torch.no_grad():
        found = model(apart(x.tolist()), src_key_padding_mask=apart(mask.tolist())).full_tensor()
        torch.testing.assert_close(found, dense(x, src_key_padding_mask=mask))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@on(3)
def test_the_backward_kernel_of_efficient_attention_gets_its_own_strides(dropout):
    def stand_in(grad, query, key, value, bias, out, *rest, **options):
        assert out.transpose(1, 2).is_contiguous()
        return query, key, value, None

    name, x = "_scaled_dot_product_efficient_attention_backward", apart(torch.ones(3, 2, 5, 4).tolist())
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, stand_in, "CPU")
        seed = torch.tensor(0)
        gradients = aten_op(name)(x, x, x, x, None, x, x[..., 0], seed, seed, dropout, [True] * 4)
    assert gradients[0].shape == x.shape


@on(2)
def test_a_mask_on_an_empty_sharded_dim():
    x = ash.distribute(torch.ones(0), ash.init(), [ash.Shard(0)])
    assert x[x > 0].tolist() == []
