"""A split model with dropout on, as it is and under torch's transforms, against one process with the same seed."""

import copy

import pytest
import torch
from torch.testing import assert_close

import anyshard as ash
from tests.marks import slow_except
from tests.ranks import on
from tests.tiny import padded_batch, tiny_model, whole

IDS = padded_batch()["input_ids"]
MODELS = {
    "llama": {"attention_dropout": 0.3},
    "gpt2": {"attention": "eager", "resid_pdrop": 0.2, "attn_pdrop": 0.2, "embd_pdrop": 0.2},
}


def by_backward(model):
    loss = model(IDS, labels=IDS, use_cache=False).loss
    loss.backward()
    return loss, [each.grad for each in model.parameters()]


def by_functional_grad(model):
    def loss_of(parameters):
        return torch.func.functional_call(model, parameters, (IDS,), {"labels": IDS}).loss

    gradients, loss = torch.func.grad_and_value(loss_of)({name: x.detach() for name, x in model.named_parameters()})
    return loss, list(gradients.values())


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return by_backward(model)


def by_compiled_layers(model):
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    return by_backward(model)


def assert_same_step(family, shares, step, **changes):
    torch.compiler.reset()
    mesh, dense = ash.init(), tiny_model(family, **MODELS[family] | changes).train()
    dense.loss_type = "ForCausalLM"  # or transformers logs a warning, which cannot be compiled
    model = ash.parallelize(copy.deepcopy(dense), mesh, shares)
    torch.manual_seed(0)
    expected = *by_backward(dense), torch.get_rng_state()
    torch.manual_seed(mesh.get_rank())
    loss, gradients = step(model)
    assert_close((loss, list(map(whole, gradients)), torch.get_rng_state()), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", slow_except(MODELS, "llama"))
@on(3)
def test_dropout_and_functional_gradients(family):
    for shares in (None, (5, 0, 4)):
        for step in (by_backward, with_checkpointing, by_functional_grad):
            assert_same_step(family, shares, step)


@pytest.mark.parametrize(
    ("family", "backend"),
    [("llama", "aot_eager"), *(pytest.param(each, "inductor", marks=pytest.mark.slow) for each in MODELS)],
)
@on(2)
def test_one_graph(family, backend):
    def step(model):
        return by_backward(torch.compile(model, fullgraph=True, backend=backend))

    for shares in [(5, 4)] if backend == "aot_eager" else [(5, 4), (0, 1)]:
        assert_same_step(family, shares, step, num_hidden_layers=1)


@pytest.mark.slow
@on(2)
def test_a_graph_for_each_layer_and_graph_breaks():
    def with_a_break(model):
        model.model.layers[0].mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break(), prepend=True)
        return by_backward(torch.compile(model, backend="aot_eager"))

    assert_same_step("llama", (5, 4), by_compiled_layers)
    assert_same_step("llama", (5, 4), with_a_break)


class Transposing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 7), torch.nn.Linear(7, 4)

    def forward(self, x):
        inner = torch.dropout(self.up(x).transpose(0, 1), 0.5, True)
        return torch.nn.functional.dropout(self.down(inner).transpose(0, 1))


@on(2)
def test_masks_follow_the_memory_order():
    torch.compiler.reset()
    torch.manual_seed(0)
    dense, x = Transposing(), torch.randn(2, 3, 4)
    model = ash.parallelize(copy.deepcopy(dense), ash.init(), plan={"up": "colwise", "down": "rowwise"})
    outputs = []
    for each in (dense, model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        outputs.append(each(x))
    assert_close(outputs[1:], outputs[:1] * 2)
