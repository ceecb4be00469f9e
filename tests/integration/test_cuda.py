"""These skip without a GPU. With one GPU they use one rank, and with more, two."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import anyshard as ash
from tests.splits import awkwardly
from tests.tiny import padded_batch, tiny_model, whole

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def tensor_ops():
    mesh, rng = ash.init(device="cuda"), random.Random(0)
    torch.manual_seed(0)
    for function in (
        lambda x: x @ x.mT,
        lambda x: x.softmax(1).cumsum(2).var(0),
        lambda x: x[x > 0],
        lambda x: x.gather(1, x.argmax(1, keepdim=True)),
        lambda x: functional.layer_norm(x, (8,)),
        lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    ):
        for _ in range(4):
            dense = torch.randn(2, 3, 5, 8).cuda().requires_grad_()
            results = function(x := awkwardly(rng, dense.cpu(), mesh).detach().requires_grad_()), function(dense)
            for result in results:
                result.square().sum().backward()
            assert_close((whole(results[0]), whole(x.grad)), (results[1], dense.grad), rtol=1e-3, atol=1e-3)


def training():
    mesh = ash.init(device="cuda")
    torch.manual_seed(0)
    dense, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).cuda(), torch.randn(5, 4).cuda()
    model = ash.DataParallel(copy.deepcopy(dense), mesh, sync_batch_norm=True)
    model(x.tensor_split(mesh.size())[mesh.get_rank()]).square().mean().backward()
    dense(x).square().mean().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in dense.parameters()])


def split_model():
    mesh = ash.init(device="cuda")
    dense, ids = tiny_model().cuda(), padded_batch()["input_ids"].cuda()
    model = ash.parallelize(copy.deepcopy(dense), mesh)
    assert_close(model(ids).logits, dense(ids).logits, rtol=1e-3, atol=1e-3)
    ash.save(model, stream := io.BytesIO())
    assert_close(ash.load(io.BytesIO(stream.getvalue())), dense.state_dict())


@pytest.mark.parametrize("body", [tensor_ops, training, split_model])
def test_on_gpus(body):
    ash.launch(body, ranks=min(2, torch.cuda.device_count()), timeout=250)


def test_a_quantized_layer_on_a_gpu():
    layer, x = ash.QuantizedLinear.from_linear(nn.Linear(70, 19), 5), torch.randn(3, 70)
    assert_close(copy.deepcopy(layer).cuda()(x.cuda()).cpu(), layer(x), rtol=1e-3, atol=1e-3)
