"""Code that works on a dense model works on the split one, or raises."""

import copy
import time
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close
from transformers import Adafactor

import anyshard as ash
from tests.ranks import on, spare_mesh
from tests.tiny import padded_batch, tiny_model, whole

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
IDS = padded_batch()["input_ids"][:1]
PLAN = {"up": "colwise", "down": "rowwise"}


class Block(nn.Module):
    def __init__(self, inside=None, after=None):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 100), nn.Linear(100, 6)
        self.inside, self.after = inside or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after(self.down(self.inside(self.up(self.norm(x)))))


def pair(dense, **options):
    return ash.parallelize(copy.deepcopy(dense), ash.init(), **options), dense


def assert_same_weights(model, dense, **tolerances):
    assert_close({name: whole(x) for name, x in model.state_dict().items()}, dict(dense.state_dict()), **tolerances)


def is_same_on_all_ranks(x):
    return ash.all_reduce(x.detach().clone(), ash.init(), "max").equal(x) and ash.all_reduce(
        x.detach().clone(), ash.init(), "min"
    ).equal(x)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
@on(2)
def test_init_code_finds_the_layers(family):
    model, dense = pair(tiny_model(family))
    assert list(map(type, model.modules())) == list(map(type, dense.modules()))

    def fill(module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            nn.init.constant_(module.weight, 0.5)

    assert_same_weights(model.apply(fill), dense.apply(fill))
    model.lm_head.reset_parameters()
    assert whole(model.lm_head.weight).abs().max() < 0.2
    model.apply(model._init_weights)
    assert all(0.005 < whole(x).std() < 0.025 for x in model.parameters() if x.ndim == 2)
    dense.load_state_dict(model.state_dict())
    assert_close(model(IDS).logits, dense(IDS).logits, **CLOSE)


@on(2)
def test_init_weights_leaves_a_loaded_model_alone(tmp_path):
    dense, mesh = tiny_model(), ash.init()
    dense.save_pretrained(tmp_path)
    torch.distributed.barrier()
    model = ash.from_pretrained(tmp_path, mesh)
    model.init_weights()
    assert_same_weights(model, dense)


@on(3)
def test_ranks_that_initialize_differently_end_with_one_model():
    model, dense = pair(tiny_model())
    torch.manual_seed(ash.init().get_rank())
    for parameter in model.parameters():
        nn.init.normal_(parameter.data, std=0.2)
    with pytest.warns(UserWarning, match="differed between its ranks"):
        logits = model.forward(IDS).logits
    assert type(model.model.norm.weight) is nn.Parameter and is_same_on_all_ranks(logits)
    dense.load_state_dict(model.state_dict())
    assert_close(logits, dense(IDS).logits, **CLOSE)


@on(2)
def test_a_large_plain_parameter_is_kept_equal_too():
    model, rank = ash.parallelize(Block(after=nn.Linear(6, 30000)), ash.init(), plan=PLAN), ash.init().get_rank()
    model(torch.ones(6))
    with torch.no_grad():
        model.after.weight[777, 1] += rank
    with pytest.warns(UserWarning, match="after.weight"):
        assert is_same_on_all_ranks(model(torch.arange(6.0)))
    model.after.weight.data.mul_(1 + 1e-6 * rank)
    with warnings.catch_warnings(action="error"):
        assert is_same_on_all_ranks(model(torch.arange(6.0)))


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5)


@pytest.mark.parametrize("shares", [None, (0, 1)])
@on(2)
def test_any_random_op_keeps_the_ranks_equal(shares):
    mesh, x = ash.init(), torch.randn(50, 6, generator=torch.Generator().manual_seed(0))
    for make in (partial(nn.AlphaDropout, 0.5), AlwaysDrops, partial(nn.Dropout, 0.0), nn.RReLU):
        for block in (Block(make(), make()), Block(inside=make())):
            model = ash.parallelize(block, mesh, shares, plan=PLAN)
            model.inside.p = model.after.p = 0.5
            torch.manual_seed(mesh.get_rank())
            first, second = model(x), model(x)
            assert is_same_on_all_ranks(first) and is_same_on_all_ranks(second) and not first.equal(second)
            assert is_same_on_all_ranks(torch.rand(3))


@on(2)
def test_ranks_drop_different_features_and_a_call_that_draws_nothing_leaves_the_generator():
    mesh, masks = ash.init(), []
    model = ash.parallelize(Block(inside=AlwaysDrops()), mesh, plan=PLAN)
    model.inside.register_forward_hook(lambda *args: masks.append(args[2][:32] == 0))
    model(torch.arange(6.0))
    assert not is_same_on_all_ranks(masks[0].float())
    model = ash.parallelize(tiny_model(), mesh).train()
    before = torch.manual_seed(mesh.get_rank()).get_state()
    model(IDS)
    assert torch.get_rng_state().equal(before)


@on(2)
def test_a_call_of_a_part_compares_its_inputs():
    model = ash.parallelize(tiny_model(), ash.init())
    for part in (model.model.layers[0].mlp, model.lm_head):
        with pytest.raises(ValueError, match="same inputs"):
            part(torch.ones(72) * ash.init().get_rank())


class Scaled(Block):
    def __init__(self, scale_of):
        super().__init__()
        self.scale, self.scale_of = nn.Parameter(torch.tensor(2.0)), scale_of

    def forward(self, x):
        return self.down(self.up(x) * self.scale_of(self, x))


@on(2)
def test_a_gradient_that_would_be_one_ranks_is_refused():
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(0), requires_grad=True)
    for dense, culprit in (
        (Block(inside=nn.Sequential(nn.PReLU())), "inside.0.weight"),
        (Scaled(lambda block, x: block.scale), "scale"),
        (Scaled(lambda block, x: x.mean()), "a tensor that needs a gradient"),
        (
            Scaled(lambda block, x: block.up.weight.full_tensor().norm() if hasattr(block.up, "kernel") else 1),
            "up.weight",
        ),
    ):
        model, _ = pair(dense, plan=PLAN)
        with pytest.raises(RuntimeError, match=f"{culprit} is used between down and its column layers"):
            model(x).sum().backward()
    model, dense = pair(Scaled(lambda block, x: block.scale), plan=PLAN)
    assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (model, dense)), **CLOSE)


@on(3)
def test_a_replicated_module_may_have_submodules():
    style = {"inside": "replicated_with_grad_allreduce"}
    model, dense = pair(Block(inside=nn.Sequential(nn.PReLU())), plan=PLAN | style)
    (model(torch.arange(6.0)).square().sum() + dense(torch.arange(6.0)).square().sum()).backward()
    assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in dense.parameters()], **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@on(2)
def test_large_addends_of_16_bits_cancel(dtype, autocast):
    dense = nn.Sequential(nn.Linear(1, 64, bias=False), nn.Linear(64, 1, bias=False)).requires_grad_(False)
    dense[0].weight.zero_()[[0, 1, 32], 0] = torch.tensor([256.0, 1, 256])
    dense[1].weight.zero_()[0, [0, 1, 32]] = torch.tensor([400.0, 100, -400])
    stored = torch.float32 if autocast else dtype
    model, _ = pair(dense.to(stored), plan={"0": "colwise", "1": "rowwise"})
    with torch.autocast("cpu", dtype, enabled=autocast):
        y = model(x := torch.ones(1, 1, dtype=stored, requires_grad=True))
    y.backward()
    assert (y.dtype, y.item(), x.grad.item()) == (dtype, 100, 100)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@on(3)
def test_gradients_in_16_bits(family):
    model, dense = pair(tiny_model(family).bfloat16(), shares=(1, 0, 2))
    (model(IDS, labels=IDS).loss + dense(IDS, labels=IDS).loss).backward()
    found, expected = (
        parameters_to_vector(whole(p.grad) for p in each.parameters()).float() for each in (model, dense)
    )
    assert (found - expected).norm() < 0.03 * expected.norm()


OPTIMIZERS = {
    "LBFGS": partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
    "Adafactor": partial(Adafactor, lr=1e-2, relative_step=False),
    "torch's Adafactor": torch.optim.Adafactor,
    "foreach": partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@on(3)
def test_optimizers_that_mix_parameters(name):
    def train(model):
        optimizer = OPTIMIZERS[name](model.parameters())

        @torch.enable_grad()
        def closure():
            optimizer.zero_grad()
            loss = model(x).tanh().square().mean() + 1e-3 * sum(p.square().sum() for p in model.parameters())
            loss.backward(inputs=list(model.parameters()))
            return loss.detach()

        for _ in range(2):
            optimizer.step(closure)
        return model

    x = torch.randn(9, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert_same_weights(*map(train, pair(Block().double(), plan=PLAN)), rtol=1e-5, atol=1e-6)


@on(2)
def test_a_gradient_scaler_skips_a_step_on_all_ranks():
    def train(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for overflows in (False, True, False):
            optimizer.zero_grad()
            scaler.scale(model(torch.arange(6.0)).square().mean()).backward()
            if overflows:
                model.up.weight.grad[99, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
        return model

    assert_same_weights(*map(train, pair(Block(), plan=PLAN)), **CLOSE)


@pytest.mark.parametrize("how", ["vector", "state dict", "assign", "foreach", "gradients"])
@on(3)
def test_plain_values_go_in_and_out(how):
    (model, dense), other = pair(tiny_model("qwen2")), tiny_model("qwen2", seed=1)
    assert parameters_to_vector(model.parameters()).equal(parameters_to_vector(dense.parameters()))
    if how == "vector":
        vector_to_parameters(parameters_to_vector(other.parameters()), model.parameters())
    elif how == "foreach":
        with torch.no_grad():
            torch._foreach_lerp_(list(model.parameters()), list(other.parameters()), 1.0)
    elif how == "gradients":
        for parameter, old, new in zip(model.parameters(), dense.parameters(), other.parameters()):
            parameter.grad = (old - new).detach()
        torch.optim.SGD(model.parameters(), 1.0).step()
        model.zero_grad()
    else:
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=how == "assign")
    (model(IDS, labels=IDS).loss + other(IDS, labels=IDS).loss).backward()
    assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in other.parameters()], **CLOSE)


@on(2)
def test_what_cannot_work_raises():
    mesh, model = ash.init(), tiny_model()
    early = torch.optim.SGD(model.parameters(), 0.1)
    ash.parallelize(model, mesh)(IDS, labels=IDS).loss.backward()
    weight = model.lm_head.weight.data
    general = ash.distribute(torch.ones(101, 72), mesh, [ash.Shard(0)])
    for kind, message, attempt in (
        (RuntimeError, "make the optimizer after", early.step),
        (ValueError, "same on all ranks", lambda: weight.copy_(torch.full(weight.shape, 1.0 + mesh.get_rank()))),
        (RuntimeError, "got a plain tensor", lambda: (weight + general) * torch.ones(72)),
        (TypeError, "cannot become a plain tensor", lambda: model.resize_token_embeddings(120, mean_resizing=False)),
        (ValueError, "split already", lambda: ash.quantize(model)),
    ):
        with pytest.raises(kind, match=message):
            attempt()


@on(2)
def test_a_model_moves_to_its_device_only_once_it_is_split():
    def check(model, device):
        assert isinstance(model.up.weight, ash.ShardedTensor)
        return model

    with mock.patch.object(Block, "to", check):
        ash.parallelize(Block(), ash.init(), plan=PLAN)


@pytest.mark.parametrize("where", ["forward", "backward", "generate"])
@on(2, both_transports=True)
def test_a_rank_that_fails_alone_is_named_at_once(where):
    mesh = spare_mesh()
    model = ash.parallelize(tiny_model(), mesh)

    def fail(*args):
        if mesh.get_rank() == 1:
            raise MemoryError("no room")
        return args[-1] if where == "generate" else None

    if where == "forward":
        model.model.layers[1].register_forward_pre_hook(fail)
    elif where == "backward":
        model.model.layers[1].input_layernorm.weight.register_hook(fail)
    started, cause = time.monotonic(), "backward pass raised" if where == "backward" else "MemoryError: no room"
    with pytest.raises((MemoryError, RuntimeError), match="no room" if mesh.get_rank() else f"rank 1 failed.*{cause}"):
        if where == "generate":
            model.generate(IDS, max_new_tokens=3, logits_processor=[lambda ids, scores: fail(scores)])
        else:
            model(IDS, labels=IDS).loss.backward()
    assert time.monotonic() - started < 60


@pytest.mark.parametrize("shares", [None, (0, 1)])
@on(2)
def test_dropout_while_decoding(shares):
    mesh, masks = ash.init(), []
    model = copy.deepcopy(ash.parallelize(tiny_model(), mesh, shares))
    for layer in model.model.layers:
        layer.mlp.act_fn = AlwaysDrops()
        layer.mlp.act_fn.register_forward_hook(lambda *args: masks.append(tuple((args[2][0, -1] == 0).tolist())))
    torch.manual_seed(mesh.get_rank())
    assert is_same_on_all_ranks(model.generate(IDS, do_sample=True, min_new_tokens=4, max_new_tokens=4))
    assert len(set(masks)) == (8 if masks[0] else 1)


@pytest.mark.parametrize("cause", ["dropout", "labels"])
@on(2)
def test_a_loss_that_differs_between_the_ranks_is_refused(cause):
    model = ash.parallelize(tiny_model(), ash.init())

    def loss(seed):
        torch.manual_seed(seed)
        if cause == "dropout":
            return functional.dropout(model.model(IDS).last_hidden_state).square().mean()
        return functional.cross_entropy(model(IDS).logits[0], IDS[0].roll(seed))

    with pytest.raises(ValueError, match="same loss on every rank"):
        loss(ash.init().get_rank()).backward()
    loss(1).backward()


class TakesOptions(Block):
    def forward(self, batch, shift=0.0):
        return self.down(self.up(batch["x"] + shift))


@on(2)
def test_inputs_that_differ_in_any_form_are_refused():
    rank, x = ash.init().get_rank(), torch.ones(2, 6)
    model, block = (
        ash.parallelize(TakesOptions(), ash.init(), plan=PLAN),
        ash.parallelize(Block(), ash.init(), plan=PLAN),
    )
    language_model = ash.parallelize(tiny_model(), ash.init())
    for attempt in (
        lambda: model({"x": x + rank}),
        lambda: model({"x": nn.Parameter(x + rank)}),
        lambda: model({"x": x}, shift=rank),
        lambda: block(x * 1e6 * (1 + rank)),
        lambda: block(x * 1e-20 * (1 + rank)),
        lambda: block(torch.eye(6).roll(rank, 0)),
        lambda: language_model.get_input_embeddings()(IDS + rank),
    ):
        with pytest.raises(ValueError, match="same inputs"):
            attempt()
    assert is_same_on_all_ranks(model({"x": x + 1e-6 * rank}))


@on(2)
def test_ranks_take_the_first_ones_training_mode():
    model, dense = pair(tiny_model(attention_dropout=0.5))
    model.train(ash.init().get_rank() == 1)
    with pytest.warns(UserWarning, match="rank 0's mode"):
        assert_close(model(IDS).logits, dense.eval()(IDS).logits, **CLOSE)


@on(2)
def test_code_that_would_see_a_part_of_the_features_is_warned():
    block, x = ash.parallelize(Block(), ash.init(), plan=PLAN), torch.ones(6)
    with warnings.catch_warnings(action="error"), block.after.register_forward_hook(lambda *_: None):
        block(x)
    for register in (block.inside.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with pytest.warns(UserWarning, match="a hook on inside"), register(lambda *_: None):
            block(x)
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="called on its own"):
        block.up(x)
    assert torch.get_rng_state().equal(state)


@on(2)
def test_a_copy_of_a_layer_does_not_copy_the_model():
    model, copied = ash.parallelize(tiny_model(), ash.init()), {}
    head, x = copy.deepcopy(model.lm_head, copied), torch.ones(72)
    assert id(model) not in copied and head(x).equal(model.lm_head(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on(1, 3)
def test_the_checks_take_empty_shards_and_batches_and_sizes_of_one(dtype):
    for width in (1, 2):
        for rows in (0, 1, 9):
            torch.manual_seed(0)
            dense = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1)).to(dtype)
            model, _ = pair(dense, plan={"0": "colwise", "2": "rowwise"})
            x, results = torch.randn(rows, 1).to(dtype).requires_grad_(), []
            for each in (model, dense):
                y = each(x)
                results.append([y, *map(whole, torch.autograd.grad(y.sum(), [x, *each.parameters()]))])
            assert_close(*results)
