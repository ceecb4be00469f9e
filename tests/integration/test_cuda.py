"""These skip without a GPU. With one GPU they use one rank, and with more, two."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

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


def efficient_attention():
    mesh = ash.init(device="cuda")
    torch.manual_seed(0)
    dense = torch.randn(2, 4, 64, 32, dtype=torch.float16, device="cuda", requires_grad=True)
    x = ash.distribute(dense, mesh, [ash.Shard(1)])
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        for each in (x, dense):
            functional.scaled_dot_product_attention(each, each, each).square().sum().backward()
    assert_close(whole(x.grad), dense.grad, rtol=2e-2, atol=2e-2)


def sampling_from_inputs_on_the_cpu():
    mesh = ash.init(device="cuda")
    model = ash.parallelize(tiny_model(), mesh)
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs)), with_kwargs=True
    )
    torch.manual_seed(mesh.get_rank())
    tokens = model.generate(torch.tensor([[5, 6]]), do_sample=True, max_new_tokens=20).cuda()
    assert ash.all_reduce(tokens.clone(), mesh, "max").equal(tokens)


def a_gpu_holds_only_its_part():
    mesh = ash.init(device="cuda")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)) for _ in range(16)))
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    ash.parallelize(model, mesh, plan={"*.0": "colwise", "*.1": "rowwise"})
    assert torch.cuda.max_memory_allocated() < nbytes * (1 / mesh.size() + 0.2)


def addends_of_16_bits():
    mesh, ids = ash.init(device="cuda"), padded_batch()["input_ids"].cuda()
    dense = tiny_model().to("cuda", torch.bfloat16)
    model = ash.parallelize(copy.deepcopy(dense), mesh)
    (model(ids, labels=ids).loss + dense(ids, labels=ids).loss).backward()
    assert_close(whole(model.lm_head.weight.grad), dense.lm_head.weight.grad, rtol=5e-2, atol=5e-2)


def two_wrappers_in_one_graph():
    mesh = ash.init(device="cuda")
    first, second = (ash.DataParallel(nn.Linear(2, 2).cuda(), mesh) for _ in range(2))
    with pytest.raises(RuntimeError, match="second DataParallel"):
        first.backward(second(first(torch.ones(3, 2, device="cuda"))).mean())


def test_a_tensor_that_is_passed_to_launch_arrives_on_each_ranks_gpu():
    ranks = min(2, torch.cuda.device_count())
    assert ash.launch(lambda x: x.device.index, torch.ones(2).cuda(), ranks=ranks, timeout=250) == list(range(ranks))


BODIES = [
    tensor_ops,
    training,
    split_model,
    efficient_attention,
    sampling_from_inputs_on_the_cpu,
    a_gpu_holds_only_its_part,
    addends_of_16_bits,
    two_wrappers_in_one_graph,
]


@pytest.mark.parametrize("body", BODIES)
def test_on_gpus(body):
    ash.launch(body, ranks=min(2, torch.cuda.device_count()), timeout=250)


def test_a_quantized_layer_on_a_gpu():
    layer, x = ash.QuantizedLinear.from_linear(nn.Linear(70, 19), 5), torch.randn(3, 70)
    assert_close(copy.deepcopy(layer).cuda()(x.cuda()).cpu(), layer(x), rtol=1e-3, atol=1e-3)
