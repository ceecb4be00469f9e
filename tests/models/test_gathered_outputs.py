"""`parallelize` on models that no style describes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

import anyshard as ash
from tests.ranks import on
from tests.tiny import padded_batch, whole

IDS = padded_batch()["input_ids"]
ENCODER = {"hidden_size": 40, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 5}
T5 = {"d_model": 40, "d_ff": 50, "d_kv": 8, "num_layers": 2, "num_heads": 5, "decoder_start_token_id": 0}
WHISPER = {"d_model": 40, "num_mel_bins": 6, "max_source_positions": 5, "max_target_positions": 20}
WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 2, f"{side}_attention_heads": 5, f"{side}_ffn_dim": 50}
IMAGES = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
SOUNDS = torch.randn(3, 6, 10, generator=torch.Generator().manual_seed(0))
CASES = {
    "bert": (AutoModelForMaskedLM, ENCODER, padded_batch()),
    "vit": (AutoModel, ENCODER | {"image_size": 8, "patch_size": 4}, {"pixel_values": IMAGES}),
    "t5": (AutoModelForSeq2SeqLM, T5, padded_batch() | {"decoder_input_ids": IDS}),
    "whisper": (AutoModelForSpeechSeq2Seq, WHISPER, {"input_features": SOUNDS, "decoder_input_ids": IDS}),
}


def split_and_compare(dense, run, shares=(3, 1, 2)):
    for parameter in dense.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model, results = ash.parallelize(copy.deepcopy(dense), ash.init(), shares), []
    for each in (model, dense):
        output = run(each)
        output.sin().mean().backward()
        results.append((output, {name: whole(p.grad) for name, p in each.named_parameters() if p.grad is not None}))
    assert_close(*results, rtol=1e-4, atol=2e-5)
    return model


def held_part(model):
    held = sum((p.to_local() if isinstance(p, ash.ShardedTensor) else p).numel() for p in model.parameters())
    return held / sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("model_type", CASES)
@on(3)
def test_encoders_and_encoder_decoders(model_type):
    auto_class, sizes, inputs = CASES[model_type]
    torch.manual_seed(0)
    dense = auto_class.from_config(AutoConfig.for_model(model_type, vocab_size=101, **sizes)).eval()
    model = split_and_compare(dense, lambda each: each(**inputs)[0])
    assert held_part(model) < 0.75
    if dense.config.is_encoder_decoder:
        options = {name: x for name, x in inputs.items() if name != "decoder_input_ids"} | {"max_new_tokens": 5}
        assert model.generate(**options).equal(dense.generate(**options))


class Mixed(nn.Module):
    """Has a tie, a layer that is used twice, one whose weight is read, and features that meet."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(101, 24, padding_idx=60), nn.Linear(24, 101)
        self.head.weight = self.table.weight
        self.twice, self.read, self.narrow = nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 2)
        self.encoder = nn.TransformerEncoderLayer(24, 3, 50, dropout=0.0, batch_first=True)

    def forward(self, ids):
        x = self.twice(self.twice(self.table(ids)).softmax(-1).flip(-1))
        x = self.encoder(functional.linear(x, self.read.weight.T))
        return self.head(x) + self.narrow(x).prod(-1, keepdim=True)


@pytest.mark.parametrize("shares", [(3, 1, 2), (0, 1, 0)])
@on(3)
def test_a_plain_module_needs_no_plan(shares):
    torch.manual_seed(0)
    dense = Mixed()
    model = split_and_compare(dense, lambda each: each(IDS), shares)
    assert model.head.weight is model.table.weight and isinstance(model.twice.weight, ash.ShardedTensor)
    assert type(model.read.weight) is nn.Parameter
    with torch.no_grad():  # where torch's encoder layer would run a fused kernel of its own
        assert_close(model.eval()(IDS), dense.eval()(IDS), rtol=1e-4, atol=2e-5)


@on(3)
def test_a_single_layer():
    torch.manual_seed(0)
    assert held_part(split_and_compare(nn.Linear(7, 30), lambda each: each(IDS / 100))) <= 0.5


@on(2)
def test_a_module_with_nothing_to_divide_is_refused():
    with pytest.raises(ValueError, match="Conv1d cannot be split: it has no linear layer"):
        ash.parallelize(nn.Conv1d(2, 2, 1), ash.init())


@on(2)
def test_a_layer_with_a_gradient_hook_stays_whole():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8))
    model[1].weight.register_hook(torch.zeros_like)
    ash.parallelize(model, ash.init())(torch.tensor(3)).sum().backward()
    assert not model[1].weight.grad.any() and whole(model[0].weight.grad)[3].all()


class Branches(nn.ModuleList):
    def forward(self, x, branch):
        return self[branch](x)


@on(2)
def test_ranks_that_call_different_layers_raise():
    model = ash.parallelize(Branches([nn.Linear(4, 4), nn.Linear(4, 4)]), ash.init())
    with pytest.raises(ValueError, match="the same layers"):
        model(torch.ones(4), ash.init().get_rank())
