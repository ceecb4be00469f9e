"""What `torch.compile` needs in order to trace sharded tensors.

The compiler runs the usual dispatch on local tensors that have no data, and records the local ops. Whatever
communicates, or reads values in Python, is recorded as one opaque op, which calls back into the same code when the
graph runs. Ranks compile different graphs, and must neither drop nor reorder that op. So it is marked as
having an effect. Inductor reorders even those, so each also takes a token from the one before.
"""

import json
import secrets
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.distributed import on_behalf_of
from anyshard.layout import Shape

Step = Callable[[list[Tensor]], Sequence[Tensor]]

_steps: list[Step] = []
# By the graph that is being recorded: its last step's token, and the results of `once_in_graph`.
_last_tokens: weakref.WeakKeyDictionary[object, Tensor] = weakref.WeakKeyDictionary()
_known: weakref.WeakKeyDictionary[object, dict[Hashable, Tensor]] = weakref.WeakKeyDictionary()
_functions: dict[str, Callable[[Tensor], Tensor]] = {}


class Output(NamedTuple):
    shape: Shape
    dtype: torch.dtype


def opaque(step: Step, inputs: Sequence[Tensor], outputs: Sequence[Output]) -> list[Tensor]:
    """Records a call of `step`, which must not change its inputs. The results are new and contiguous."""
    if _torch.is_tracing_a_checkpoint():
        what = "a collective or a random op within an activation checkpoint, as it may not repeat one"
        raise refusal(what, "put the checkpoint around the compiled function")
    _steps.append(step)
    # The graph states the outputs, as the compiler looks its kernels up by the graph.
    described = json.dumps([[list(map(int, shape)), str(dtype).removeprefix("torch.")] for shape, dtype in outputs])
    graph = _torch.graph_being_recorded()
    previous = _last_tokens.get(graph) if graph else None
    *results, token = torch.ops.anyshard.run_step(list(inputs), previous, len(_steps) - 1, described)
    if graph:
        _last_tokens[graph] = token
    return results


def run_or_record(step: Step, x: Tensor, outputs: Sequence[Output]) -> Sequence[Tensor]:
    """Runs a step on one tensor now, or records it if the compiler is tracing that tensor."""
    return opaque(step, [x], outputs) if _torch.is_traced(x) else step([x])


def once_in_graph(key: Hashable, record: Callable[[], Tensor]) -> Tensor:
    """The compiler merges no steps that have an effect, so this reuses an earlier result for the same key."""
    graph = _torch.graph_being_recorded()
    known = _known.setdefault(graph, {}) if graph else {}
    if key not in known:
        known[key] = record()
    return known[key]


def _run_step(inputs: list[Tensor], previous: Tensor | None, step: int, outputs: str) -> list[Tensor]:
    addresses = {x.untyped_storage().data_ptr() for x in inputs}
    results = []
    for result in _steps[step](inputs):
        is_new = result.untyped_storage().data_ptr() not in addresses and not result.storage_offset()
        results.append(result.contiguous() if is_new else result.clone(memory_format=torch.contiguous_format))
        addresses.add(result.untyped_storage().data_ptr())
    return [*results, _token(inputs)]


def _token(inputs: list[Tensor]) -> Tensor:
    return inputs[0].new_empty(1, dtype=torch.bool)


def _trace_step(inputs: list[Tensor], previous: Tensor | None, step: int, outputs: str) -> list[Tensor]:
    results = [inputs[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in json.loads(outputs)]
    return [*results, _token(inputs)]


@_torch.never_compiled
def in_graph(function: Callable[..., Tensor], x: Tensor, *constants: Any) -> Tensor:
    """Calls `function(x, *constants)`. The compiler records the ops that it runs, and does not read its Python."""
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.anyshard.call(x, _name_for(function, *constants))
    return function(x, *constants)


def check_in_graph(check: Callable[..., None], x: Tensor, *constants: Any) -> None:
    """Calls `check(x, *constants)`, which may read values and communicate. A compiled graph does so when it runs."""
    in_graph(_as_step, x.detach(), check, *constants)


def _as_step(x: Tensor, check: Callable[..., None], *constants: Any) -> Tensor:
    def step(tensors: list[Tensor]) -> list[Tensor]:
        check(tensors[0], *constants)
        return []

    run_or_record(step, x, [])
    return x


@_torch.run_while_compiling
def _name_for(function: Callable[..., Tensor], *constants: Any) -> str:
    """The name is random, so that no graph from the cache on disk is taken for one that has it."""
    name = secrets.token_hex(8)
    _functions[name] = lambda x: function(x, *constants)
    return name


def refusal(what: str, remedy: str = "do that outside the compiled function") -> NotImplementedError:
    return NotImplementedError(f"torch.compile cannot trace {what}: {remedy}")


@contextmanager
def refusing_to_read_values(op: _torch.Op) -> Iterator[None]:
    try:
        with on_behalf_of(op):
            yield
    except _torch.value_needed_error():
        raise refusal(f"{op} on a ShardedTensor, as its steps depend on the values") from None


_library = torch.library.Library("anyshard", "FRAGMENT")
_library.define("run_step(Tensor[] inputs, Tensor? previous, int step, str outputs) -> Tensor[]")
_library.impl("run_step", _run_step, "CompositeExplicitAutograd")
torch.library.register_fake("anyshard::run_step", _trace_step, lib=_library)
_torch.mark_as_effectful(_library, "anyshard::run_step")
_library.define("call(Tensor x, str function) -> Tensor")
_library.impl("call", lambda x, function: _functions[function](x), "CompositeImplicitAutograd")
