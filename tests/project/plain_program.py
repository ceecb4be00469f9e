"""A program that trains plain models before and after it uses anyshard. It needs a fresh process."""

import sys
from types import FunctionType, ModuleType

import torch
import torch.distributed.checkpoint
import transformers.trainer  # noqa: F401
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

REGISTRIES = {
    "torch.nn.modules.module": "_global_parameter_registration_hooks _global_forward_hooks",
    "torch.optim.optimizer": "_foreach_supported_types _global_optimizer_pre_hooks _global_optimizer_post_hooks",
    "torch.utils._foreach_utils": "_foreach_supported_types",
    "torch._weights_only_unpickler": "_marked_safe_globals_set",
}
IDS = torch.tensor([[1, 2, 3]])


def namespaces():
    """The imported modules of the three libraries, and their classes."""
    libraries = ("torch", "transformers", "peft")
    modules = [each for name, each in sys.modules.items() if name.partition(".")[0] in libraries]
    classes = {id(each): each for module in modules for each in vars(module).values() if issubclass(type(each), type)}
    return [each for each in modules if type(each) is ModuleType] + list(classes.values())


def snapshot(owners):
    """Their functions, torch's registries, and the kernels that Python code has given aten."""
    found = {
        (id(owner), owner.__name__, name): (id(each), id(each.__code__) if type(each) is FunctionType else None)
        for owner in owners
        for name, each in vars(owner).items()
        if callable(each) or hasattr(type(each), "__get__")
    }
    for module, names in REGISTRIES.items():
        found |= {(module, name): len(getattr(sys.modules[module], name)) for name in names.split()}
    return found | {key: True for key in torch.library._impls if key.startswith("aten/")}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes))


def train(model):
    """Returns what peft would save."""
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "lm_head"], lora_dropout=0.5))
    optimizer = torch.optim.Adam(model.train().parameters())
    for _ in range(2):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    return get_peft_model_state_dict(model, save_embedding_layers=True)


def train_plain(folder):
    model = llama()
    model.lm_head.register_buffer("scales", torch.ones(1))  # as other libraries' quantized layers have
    model.save_pretrained(folder)
    return train(model)


def main(folder):
    expected = train_plain(folder)
    before = snapshot(owners := namespaces())
    import anyshard as ash

    for name in ash.__all__:
        getattr(ash, name)
    changed = {key for key, _ in before.items() ^ snapshot(owners).items()}
    assert not changed, changed

    assert train(ash.quantize(llama()))  # through a `get_peft_model` that was imported before the patches
    ash.DataParallel(nn.Linear(2, 2), ash.init(), shard=True)(torch.ones(1, 2)).mean().backward()
    torch.testing.assert_close(train_plain(folder), expected, rtol=0, atol=0)
