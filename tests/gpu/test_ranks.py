"""These skip without a GPU. They run 3 ranks over NCCL, which share GPUs where there are fewer."""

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
from anyshard.distributed import context_of
from anyshard.distributed.launch import Workers
from tests.gpu.sharing import share_gpus
from tests.integrations import test_trainer
from tests.integrations.test_peft import adapted, assert_near
from tests.splits import awkwardly
from tests.tiny import padded_batch, tiny_model, whole

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
RANKS = 3


@pytest.fixture(scope="module")
def pools():
    """Holds one pool, or none after a failure."""
    held = []
    yield held
    for pool in held:
        pool.close()


@pytest.fixture
def on_gpus(pools):
    def run(body, *args):
        if not pools:
            pools.append(Workers(RANKS))
            pools[0].run(share_gpus, timeout=120)
        try:
            return pools[0].run(body, *args, timeout=60)
        except BaseException:
            pools.pop().close()
            raise

    return run


def reductions():
    mesh = ash.init(device="cuda")
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        for size in (0, 1, 5, 100_000):
            parts = torch.randint(1, 4, (RANKS, size), generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
            for op, reduce in {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "prod": torch.prod}.items():
                assert ash.all_reduce(parts[mesh.get_rank()].clone(), mesh, op).equal(reduce(parts, 0).to(dtype))


def gathers():
    mesh = ash.init(device="cuda")
    for sizes in (3, 3, 3), (5, 0, 1), (0, 0, 0), (0, 0, 1), (1 << 22, 1, 1 << 21):
        dense = torch.arange(sum(sizes), device="cuda")
        x = ash.distribute(dense, mesh, [ash.Shard(0, sizes)])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found = context_of(mesh).groups[0].all_gather(x.to_local(), sizes)
        assert torch.cuda.max_memory_allocated() - before < dense.nbytes + (1 << 21)  # so no copy for each rank
        assert found.equal(dense) and x.full_tensor().equal(dense)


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


def training(device="cuda"):
    mesh = ash.init(device=device)
    torch.manual_seed(0)
    dense, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)).cuda(), torch.randn(5, 4).cuda()
    model = ash.DataParallel(copy.deepcopy(dense), mesh)
    model(x.tensor_split(mesh.size())[mesh.get_rank()]).square().mean().backward()
    dense(x).square().mean().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in dense.parameters()])


def training_on_a_mesh_of_cpus():
    """As a ported script has it, with `init()` in place of `init_process_group`."""
    training("cpu")


def split_model():
    mesh = ash.init(device="cuda")
    dense, ids = tiny_model().cuda(), padded_batch()["input_ids"].cuda()
    model = ash.parallelize(copy.deepcopy(dense), mesh)
    assert_close(model(ids).logits, dense(ids).logits, rtol=1e-3, atol=1e-3)
    ash.save(model, stream := io.BytesIO())
    assert_close(ash.load(io.BytesIO(stream.getvalue())), dense.state_dict())


def training_with_an_empty_batch(**options):
    mesh = ash.init(device="cuda")
    dense, ids = tiny_model().cuda().train(), padded_batch()["input_ids"].cuda()
    model = ash.DataParallel(copy.deepcopy(dense), mesh, **options)
    mine = ids.split([2, 0, 1])[mesh.get_rank()]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, dense)]
    for _ in range(3):
        model.backward(model(mine, labels=mine).loss if len(mine) else None, weight=len(mine))
        dense(ids, labels=ids).loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(list(map(whole, model.parameters())), list(dense.parameters()), rtol=1e-3, atol=1e-4)


def sharded_training():
    training_with_an_empty_batch(shard=True, shares=(0, 1, 2))


def batch_norm_over_ragged_rows():
    mesh = ash.init(device="cuda")
    torch.manual_seed(0)
    dense, weight, bias = torch.randn(5, 4, 3, 3).cuda().requires_grad_(), torch.randn(4).cuda(), torch.randn(4).cuda()
    for placement in ash.Shard(0, (4, 0, 1)), ash.Shard(1, (0, 3, 1)):
        x, dense.grad = ash.distribute(dense, mesh, [placement]), None
        affine = [ash.distribute(each, mesh, [ash.Replicate()]) for each in (weight, bias)]
        functional.batch_norm(x, None, None, *affine, training=True).sin().sum().backward()
        functional.batch_norm(dense, None, None, weight, bias, training=True).sin().sum().backward()
        assert_close(whole(x.grad), dense.grad, rtol=1e-3, atol=1e-3)


def fused_attention(backend):
    mesh = ash.init(device="cuda")
    torch.manual_seed(0)
    dense = torch.randn(2, 4, 64, 32, dtype=torch.float16, device="cuda", requires_grad=True)
    for placement in ash.Shard(1, (2, 1, 1)), ash.Shard(1, (3, 0, 1)), ash.Shard(0), ash.Shard(2):
        x, dense.grad = ash.distribute(dense, mesh, [placement]), None
        with sdpa_kernel(getattr(SDPBackend, backend)):
            for each in (x, dense):
                functional.scaled_dot_product_attention(each, each, each).square().sum().backward()
        assert_close(whole(x.grad), dense.grad, rtol=2e-2, atol=2e-2)


def loading_and_generating(folder, bits):
    mesh, batch = ash.init(device="cuda"), padded_batch()
    expected = ash.from_pretrained(folder, bits=bits)(**batch).logits
    model = ash.from_pretrained(folder, mesh, bits=bits, shares=(3, 0, 1))
    batch = {name: tensor.cuda() for name, tensor in batch.items()}
    is_real = batch["attention_mask"].bool().cpu()
    tolerance = 0.1 if bits else 1e-3  # only the CPU's kernels round activations
    assert_close(model(**batch).logits.cpu()[is_real], expected[is_real], rtol=tolerance, atol=tolerance)
    tokens = model.generate(**batch, max_new_tokens=5, do_sample=True)
    assert ash.all_reduce(tokens.clone(), mesh, "max").equal(tokens)


def sharded_checkpoint(folder):
    mesh, dense = ash.init(device="cuda"), torch.arange(35.0).view(5, 7).cuda()
    ash.save_sharded({"x": ash.distribute(dense, mesh, [ash.Shard(0, (4, 0, 1))]), "plain": dense}, folder)
    state = {"x": ash.distribute(dense * 0, mesh, [ash.Shard(1)]), "plain": dense * 0}
    ash.load_sharded(folder, into=state)
    assert_close([whole(state["x"]), state["plain"], ash.load_sharded(folder)["plain"]], [dense] * 3)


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
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ash.parallelize(model, mesh, plan={"*.0": "colwise", "*.1": "rowwise"})
    assert torch.cuda.max_memory_allocated() - before < nbytes * (1 / mesh.size() + 0.2)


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


def qlora(folder, way):
    mesh, ids = ash.init(device="cuda"), padded_batch()["input_ids"].cuda()
    dense = adapted(ash.from_pretrained(folder, bits=4).cuda())
    if way == "split":
        model = adapted(ash.from_pretrained(folder, mesh, bits=4, shares=(3, 0, 1)))
        own = ids
    else:
        model = ash.DataParallel(adapted(ash.from_pretrained(folder, bits=4).cuda()), mesh, shard=True)
        own = ids[mesh.get_rank(), None]
    for each, rows in (model, own), (dense, ids):
        each(rows, labels=rows).loss.backward()
    gradients = ([whole(p.grad) for p in each.parameters() if p.requires_grad] for each in (model, dense))
    assert_near(*map(nn.utils.parameters_to_vector, gradients), 5e-3)


def train_and_resume(folder, options):
    size, saving = (3, 1, 2)[ash.init().get_rank()], {"save_strategy": "steps", "save_steps": 5}
    test_trainer.run(ash.Trainer, tiny_model, folder, size, options, **saving)
    return test_trainer.run(ash.Trainer, tiny_model, folder, size, options, str(folder / "checkpoint-5"), **saving)


def background_saves(folder):
    mesh, dense = ash.init(device="cuda"), torch.arange(35.0).view(5, 7).cuda()
    checkpoints, state = ash.Checkpoints(folder), {"x": ash.distribute(dense, mesh, [ash.Shard(0, (4, 0, 1))])}
    saving = checkpoints.save(state, 1, background=True)
    state["x"].zero_()
    saving.result()
    checkpoints.load(into=state)
    assert whole(state["x"]).equal(dense)


def test_a_tensor_that_is_passed_to_launch_arrives_on_each_ranks_gpu():
    ranks = min(2, torch.cuda.device_count())
    assert ash.launch(lambda x: x.device.index, torch.ones(2).cuda(), ranks=ranks, timeout=250) == list(range(ranks))


BODIES = [
    reductions,
    gathers,
    tensor_ops,
    batch_norm_over_ragged_rows,
    training,
    training_on_a_mesh_of_cpus,
    training_with_an_empty_batch,
    sharded_training,
    split_model,
    sampling_from_inputs_on_the_cpu,
    a_gpu_holds_only_its_part,
    addends_of_16_bits,
    two_wrappers_in_one_graph,
]


@pytest.mark.parametrize("body", BODIES)
def test_on_gpus(on_gpus, body):
    on_gpus(body)


@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention(on_gpus, backend):
    on_gpus(fused_attention, backend)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_model_loads_to_the_gpus(on_gpus, tmp_path, bits):
    tiny_model().save_pretrained(tmp_path)
    on_gpus(loading_and_generating, tmp_path, bits)


def test_a_sharded_checkpoint_loads_to_the_gpus(on_gpus, tmp_path):
    on_gpus(sharded_checkpoint, tmp_path / "run")


@pytest.mark.parametrize("bits", [None, 8])
def test_a_mixture_loads_to_the_gpus(on_gpus, variant, bits):
    on_gpus(loading_and_generating, variant("granitemoe"), bits)


@pytest.mark.parametrize("way", ["split", "sharded"])
def test_qlora(on_gpus, variant, way):
    on_gpus(qlora, variant("llama"), way)


@pytest.mark.parametrize("options", [{}, {"shard": True, "shares": (1, 2, 0)}], ids=["replicated", "sharded"])
def test_the_trainer(on_gpus, tmp_path, options):
    expected = test_trainer.one_process(tiny_model)
    test_trainer.assert_all_close(on_gpus(train_and_resume, tmp_path, options), expected)


def test_checkpoints_are_saved_in_the_background(on_gpus, tmp_path):
    on_gpus(background_saves, tmp_path)


def test_more_ranks_than_gpus_are_refused():
    with pytest.raises(RuntimeError, match="are on the same GPU"):
        ash.launch(lambda: ash.init(device="cuda") and None, ranks=torch.cuda.device_count() + 1, timeout=250)
