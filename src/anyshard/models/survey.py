"""Sorts a model's layers into those that can be split or quantized, and those that must stay as they are."""

import re
from collections import defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase

from torch import Tensor, nn

from anyshard.models.experts import ExpertsSpec, experts_spec
from anyshard.models.families import family_of
from anyshard.models.weight_reads import layers_with_read_weights
from anyshard.quant import is_linear, is_plain_embedding

LARGE_TABLE = 1 << 22
_ROUTER_NAMES = ("router", "gate", "shared_expert_gate")


class Survey:
    """All that splitting and quantizing need to know of a float model's layers. Names are full ones."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.names: dict[Tensor, list[str]] = defaultdict(list)  # of each parameter
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.names[parameter].append(name)
        self.experts: dict[str, ExpertsSpec] = {}
        for name, module in self.modules.items():
            if spec := experts_spec(module):
                self.experts[name] = spec
        self.vocabulary = _vocabulary_layers(self.modules)
        self.read_layers = layers_with_read_weights(model) - self._called_layers() - self.vocabulary
        self.routers = self._routers()

        layers = [name for name, each in self.modules.items() if is_linear(each) or isinstance(each, nn.Embedding)]
        # Why each of the linear layers and embeddings that must stay as they are has to.
        self.fixed = {name: reason for name in layers if (reason := self._reason_to_stay(name))}
        free = {self.modules[name] for name in layers if name not in self.fixed}
        for name in layers:
            owners = {model.get_submodule(parent_of(each)) for each in self.names_of_weight(name)}
            if name not in self.fixed and not owners <= free:
                self.fixed[name] = "it shares its weight with a module that is not a plain layer"
        self.linears = [name for name in layers if name not in self.fixed and is_linear(self.modules[name])]
        self.embeddings = [name for name in layers if name not in self.fixed and not is_linear(self.modules[name])]

    def names_of_weight(self, layer: str) -> list[str]:
        """All the names of a layer's weight, which has several if it is tied."""
        weight = dict(self.modules[layer].named_parameters(recurse=False)).get("weight")
        return [] if weight is None else self.names[weight]

    def is_usual_table(self, name: str) -> bool:
        """Whether it is the token embedding, or a small table such as one of positions."""
        module = self.modules[name]
        return isinstance(module, nn.Embedding) and (name in self.vocabulary or module.weight.numel() < LARGE_TABLE)

    def reason_for(self, parameter: str) -> str:
        """Why a parameter that is no weight of a free layer stays as it is."""
        owner = parent_of(parameter)
        return self.fixed.get(owner) or ("it routes tokens" if owner in self.routers else "it is no linear layer")

    def _reason_to_stay(self, name: str) -> str | None:
        if name in self.routers:
            return "it routes tokens"  # it is small, and a rounded one chooses other experts
        if name in self.read_layers:
            return "the model's code reads its weight"
        if isinstance(self.modules[name], nn.Embedding) and not is_plain_embedding(self.modules[name]):
            return "it is more than a lookup"
        return None

    def _called_layers(self) -> set[str]:
        called: set[str] = set()
        for prefix, module in self.modules.items():
            for pattern in family_of(module).called_layers(module.config) if "config" in vars(module) else ():
                called.update(name for name, _ in module.named_modules(prefix=prefix) if fnmatchcase(name, pattern))
        return called

    def _routers(self) -> set[str]:
        routers: set[str] = set()
        for name, module in self.modules.items():
            if name.rpartition(".")[2] in _ROUTER_NAMES:
                parent = self.modules[parent_of(name)]
                is_mixture = hasattr(parent, "experts") or name.endswith("router")
                if is_mixture and type(parent).__module__.startswith("transformers."):
                    routers.update(inner for inner, _ in module.named_modules(prefix=name))
        return routers


def _vocabulary_layers(modules: dict[str, nn.Module]) -> set[str]:
    """The token embeddings and output layers. They are too large to keep whole for the rare call that reads them."""
    found = []
    for module in modules.values():
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            if hasattr(type(module), getter):
                with suppress(NotImplementedError, AttributeError):
                    found.append(getattr(module, getter)())
    return {name for name, module in modules.items() if any(module is each for each in found)}


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def numbered_layer_of(name: str) -> str | None:
    """The decoder layer that a module or a parameter lies in: its name up to the first number."""
    found = re.match(r".*?\.\d+(?=\.|$)", name)
    return found[0] if found else None


def join(parent: str, name: str) -> str:
    """The full name of a member. The top module's own name is empty."""
    return f"{parent}.{name}" if parent else name
