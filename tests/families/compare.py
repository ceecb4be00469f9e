"""Compares one family on several ranks with transformers in one process."""

import inspect
import warnings
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import anyshard as ash
from anyshard.hf.continuation import Continuation, can_prefill_in_chunks
from anyshard.hf.tp_plan import make_plan
from anyshard.models.language_model import cached_bytes_per_token, vocabulary_size
from anyshard.quant import PackedModule
from tests.families.configs import VOCABULARY, tiny_config
from tests.families.stages import check_stages
from tests.tiny import whole

SHARES = (3, 1, 2)
LARGEST_PART = 0.75
_PROMPT, _NEW_TOKENS = 7, 4
_FLOAT_ERROR = 2e-4  # of a tensor's norm
# At 8 bits the oracle has the same weights. Its results move by some amount when its linear layers' inputs are
# rounded to int8, and ours may differ from its by a few times that.
_ROUNDINGS = 3


@dataclass
class Result:
    largest_part: float  # of the parameters, on any rank
    heads: bool  # whether any layer is split by heads
    experts: bool
    layers: bool  # whether it can be split by layers
    float_share: float  # of the parameters at 8 bits, apart from embeddings


def random_model(model_type, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(model_type, **changes), experts_implementation="eager").eval()
    for parameter in model.parameters():  # biases and norms start as constants, which would hide a wrong cut
        parameter.data += (0.1 if parameter.ndim < 2 else 0.03) * torch.randn_like(parameter)
    return model


def save(model_type, folder, **changes):
    """Writes the family's checkpoint, and checks that transformers itself can run it."""
    random_model(model_type, **changes).save_pretrained(folder)
    config = tiny_config(model_type, **changes)
    if config.sub_configs.get("text_config"):  # some of these save only that of their text model
        config.save_pretrained(folder)
    observe(_oracle(folder))


def _oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", dtype=torch.float32)


def observe(model, answer=None):
    """Logits, gradients, and the logits of each step of decoding `answer`, by default the greedy one."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, VOCABULARY, (2, _PROMPT), generator=generator)
    model.train(model.config.model_type == "reformer")  # which has no backward pass otherwise
    logits = model(ids, use_cache=False).logits
    seen = {"logits": logits.detach()}
    if logits.requires_grad:
        logits.backward(torch.randn(logits.shape, generator=generator))
    seen["gradients"] = {_text_name(name): whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}

    def allowed(row, tokens):
        return list(range(3, VOCABULARY)) if answer is None else [int(answer[row, len(tokens)])]

    options = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "prefix_allowed_tokens_fn": allowed}
    options |= {"forced_eos_token_id": None, "suppress_tokens": None, "begin_suppress_tokens": None}
    output = model.eval().generate(
        ids, attention_mask=torch.ones_like(ids), output_logits=True, return_dict_in_generate=True, **options
    )
    return seen | {"answer": output.sequences, "decoded": torch.stack(output.logits)}


def _text_name(name):
    return name.replace("model.language_model.", "model.")


def _relative_error(found, expected, least_norm=0.0):
    assert found.shape == expected.shape
    finite = expected.abs() < 1e30
    return float((found - expected)[finite].norm() / max(expected[finite].norm(), least_norm))


def _errors(found, expected):
    """The relative errors of the logits, of decoding, and of the worst gradient."""
    errors = {what: _relative_error(found[what], expected[what]) for what in ("logits", "decoded")}
    # A gradient that is 0 but for rounding, as that of a key's bias is, has no scale of its own.
    least_norm = 0.01 * max(gradient.norm() for gradient in expected["gradients"].values())
    of_gradients = [
        _relative_error(gradient, expected["gradients"].get(name, torch.zeros_like(gradient)), least_norm)
        for name, gradient in found["gradients"].items()
    ]
    return errors | {"gradients": torch.tensor([0.0, *of_gradients]).max().item()}  # which keeps a NaN


def _compare(found, expected, tolerances):
    for what, error in _errors(found, expected).items():
        assert error <= tolerances[what], f"the {what} are off by {error:.2g}, and may be by {tolerances[what]:.2g}"


def _with_rounded_inputs(oracle):
    def round_input(layer, args):
        blocks = torch.nn.functional.pad(args[0], (0, -args[0].shape[-1] % 32)).unflatten(-1, (-1, 32)).detach()
        step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return args[0] + ((blocks / step).round() * step - blocks).flatten(-2)[..., : args[0].shape[-1]], *args[1:]

    for layer in oracle.modules():
        if isinstance(layer, (torch.nn.Linear, transformers.Conv1D)):
            layer.register_forward_pre_hook(round_input)
    return oracle


def _with_quantized_weights(oracle, quantized):
    """Gives the oracle the weights that a quantized model stands for."""
    parameters = {_text_name(name): each for name, each in oracle.named_parameters(remove_duplicate=False)}
    for name, module in quantized.named_modules():
        if isinstance(module, PackedModule):
            owner = name if f"{name}.weight" in parameters else name.rpartition(".")[0]
            layer = {_text_name(f"{key}."): each for key, each in oracle.named_modules(remove_duplicate=False)}[
                f"{owner}."
            ]
            is_transposed = getattr(layer, "is_transposed", type(layer).__name__ in ("Conv1D", "Llama4TextExperts"))
            weight = parameters.get(f"{name}.weight", parameters.get(name))
            values = module.dequantize().mT if is_transposed else module.dequantize()
            assert _relative_error(values, weight.data) < 0.01, f"{name} has other weights"
            weight.data.copy_(values)
    return oracle


@contextmanager
def _top_k_choices(choices):
    """Records what `topk` chooses in an empty list, or else repeats it. Rounding would tip near ties of experts."""
    recorded, real_topk, real_max = iter(list(choices)) if choices else None, torch.topk, torch.Tensor.max

    def topk(input, k, dim=-1, **options):
        if recorded is None:
            choices.append(real_topk(input, k, dim, **options).indices)
        indices = (choices[-1] if recorded is None else next(recorded)).clone()
        return torch.return_types.topk((input.gather(dim, indices), indices))

    def largest(input, *args, **options):
        if input.ndim == 2 and options == {"dim": -1, "keepdim": True}:  # as PhiMoE's router asks
            return torch.return_types.max(topk(input, 1, options["dim"]))
        return real_max(input, *args, **options)

    with mock.patch.object(torch, "topk", topk), mock.patch.multiple(torch.Tensor, topk=topk, max=largest):
        yield


def check_floats(model, oracle):
    expected = observe(oracle)
    found = observe(model, expected["answer"])
    _compare(found, expected, defaultdict(lambda: _FLOAT_ERROR))
    names = {_text_name(name) for name, each in model.named_parameters() if each.requires_grad}
    assert found["gradients"].keys() >= expected["gradients"].keys() & names, "some gradients are missing"


@torch.no_grad()
def check_stepping(model, oracle):
    """The engine's loop around a model's own forward must give the logits of `generate`."""
    ids = torch.arange(5, 5 + _PROMPT)[None]
    options = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "eos_token_id": None, "forced_eos_token_id": None}
    expected = oracle.generate(
        ids, attention_mask=torch.ones_like(ids), output_logits=True, return_dict_in_generate=True, **options
    )
    continuation = Continuation(model, ids[0].tolist(), outputs=1)
    for token, logits in zip(expected.sequences[0, _PROMPT:].tolist(), expected.logits):
        assert _relative_error(continuation.take_logits(), logits) <= _FLOAT_ERROR, "the engine's steps are off"
        continuation.extend([token], 1)
    if can_prefill_in_chunks(model):
        chunked = Continuation(model, ids[0, :2].tolist(), outputs=0)
        chunked.extend(ids[0, 2:].tolist(), outputs=1)
        assert _relative_error(chunked.take_logits(), expected.logits[0]) <= _FLOAT_ERROR, "a chunked prompt is off"
    assert cached_bytes_per_token(model) > 0 and vocabulary_size(model.config) >= continuation.take_logits().shape[1]
    if model.config.model_type in ("xlm", "xlnet"):  # which predict one place at a time
        with pytest.raises(RuntimeError, match="last token alone"):
            Continuation(model, ids[0].tolist(), outputs=_PROMPT)
    else:
        scored = Continuation(model, ids[0].tolist(), outputs=_PROMPT).take_logits()
        wanted = oracle(ids, **_positions_of_generate(oracle, ids)).logits[0]
        assert _relative_error(scored, wanted) <= _FLOAT_ERROR, "the engine's logits of a prompt are off"


def _positions_of_generate(model, ids):
    """`generate` counts from 0, and so does the engine. Left alone, RoBERTa's kin count from after the padding id."""
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()) and (
        "position_ids" in inspect.signature(model.forward).parameters
    ):
        return {"position_ids": torch.arange(ids.shape[1])[None]}
    return {}


def check(folder, shares=SHARES):
    """Runs on every rank. Raises unless the split model is right, in float32 and at 8 bits."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "the model could not be run on a sample")
    mesh = ash.init()
    model = ash.from_pretrained(folder, mesh, shares=shares)
    check_floats(model, _oracle(folder))
    check_stepping(model, _oracle(folder))

    held = sum((each.to_local() if hasattr(each, "to_local") else each).numel() for each in model.parameters())
    count = sum(each.numel() for each in model.parameters())
    largest = ash.all_reduce(torch.tensor(held / count), mesh, "max").item()

    one_rank = ash.from_pretrained(folder, bits=8)
    choices = []
    with _top_k_choices(choices):
        expected = observe(_with_quantized_weights(_oracle(folder), one_rank))
    with _top_k_choices(choices):
        rounded = observe(_with_rounded_inputs(_with_quantized_weights(_oracle(folder), one_rank)), expected["answer"])
    tolerances = {what: _ROUNDINGS * error for what, error in _errors(rounded, expected).items()}
    for quantized in (one_rank, ash.from_pretrained(folder, mesh, bits=8, shares=shares)):
        assert quantized.num_parameters() == count
        with _top_k_choices(choices):
            _compare(observe(quantized, expected["answer"]), expected, tolerances)

    by_layers = check_stages(folder, [None, 8, None][mesh.get_rank() % 3])
    plan = make_plan(ash.from_pretrained(folder), shares)
    tables = {each.weight for each in one_rank.modules() if isinstance(each, torch.nn.Embedding)}
    in_floats = sum(each.numel() for each in one_rank.parameters() if each not in tables)
    return Result(largest, any(each.heads for each in plan.sublayers), bool(plan.experts), by_layers, in_floats / count)
