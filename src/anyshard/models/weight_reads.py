"""Finds the layers whose weight a model's own code reads, where most code would call the layer.

It goes by bytecode, which every rank has even if it lacks the source. It finds `self.layer.weight` and the like in
`forward` and the methods that this names. If it misses a read of a layer's `weight`, a sharded one is gathered for
that, and a quantized one raises.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# These need none of a weight's values.
_DESCRIBING_ATTRIBUTES = ("dtype", "device", "shape")
_DESCRIBING_FUNCTIONS = ("isinstance", "hasattr")


def layers_with_read_weights(model: nn.Module) -> set[str]:
    """The names of those layers."""
    found = set()
    for prefix, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            found.add(f"{prefix}.out_proj".lstrip("."))
        for variable, path in _reads_in(type(module)):  # type: ignore[arg-type]
            for name, _ in module.named_modules():
                if name == path or (variable != "self" and name.endswith(f".{path}")):
                    found.add(f"{prefix}.{name}".lstrip("."))
    return found


@functools.lru_cache(maxsize=1024)
def _reads_in(kind: type[nn.Module]) -> set[tuple[str, str]]:
    """For each `variable.some.path.weight` in a class's forward pass, the variable and the path."""
    reads = set()
    for code in _forward_code(kind):
        for caller, variable, attributes in _attribute_chains(code):
            if "weight" not in attributes[1:] or caller in _DESCRIBING_FUNCTIONS:
                continue
            position = attributes.index("weight", 1)
            if not any(name in _DESCRIBING_ATTRIBUTES for name in attributes[position:]):
                reads.add((variable, ".".join(attributes[:position])))
    return reads


def _forward_code(kind: type[nn.Module]) -> list[CodeType]:
    """The code of `forward` and of the methods that it leads to. That of torch's own modules is left out."""
    classes = [each for each in kind.__mro__ if not each.__module__.startswith("torch.nn.")]
    found: list[CodeType] = []
    pending, seen = ["forward"], {"forward", "__init__"}
    while pending:
        name = pending.pop()
        for method in (vars(each).get(name) for each in classes):
            for code in _code_of(method) if isinstance(method, FunctionType) else ():
                found.append(code)
                pending += set(code.co_names) - seen
                seen.update(code.co_names)
    return found


def _code_of(function: FunctionType) -> Iterator[CodeType]:
    """A function's code without its decorators, and that of the functions and comprehensions within it."""
    pending = [getattr(inspect.unwrap(function), "__code__", function.__code__)]
    while pending:
        code = pending.pop()
        yield code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _attribute_chains(code: CodeType) -> Iterator[tuple[str, str, list[str]]]:
    """For each `f(x.a.b)`: "f", "x" and ["a", "b"]. The first is merely what is loaded just before."""
    before, variable, attributes = "", "", []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _ATTRIBUTE_LOADS:
            attributes.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            yield before, variable, attributes
            before, variable, attributes = variable, str(instruction.argval), []
