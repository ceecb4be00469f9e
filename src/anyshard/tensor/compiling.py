"""What `torch.compile` needs in order to trace sharded tensors.

The compiler runs the usual dispatch on local tensors that have no data, and records the local ops. Whatever
communicates, or reads values in Python, is recorded as one opaque op, which calls back into the same code when the
graph runs. Ranks compile different graphs, so that op is marked as having an effect: no rank drops or reorders it.
"""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.layout import Shape

Step = Callable[[list[Tensor]], Sequence[Tensor]]

_steps: list[Step] = []


class Output(NamedTuple):
    shape: Shape
    dtype: torch.dtype


def opaque(step: Step, inputs: Sequence[Tensor], outputs: Sequence[Output]) -> list[Tensor]:
    """Records a call of `step`, which must not change its inputs. The results are new and contiguous."""
    _steps.append(step)
    # The graph states the outputs, as the compiler looks its kernels up by the graph.
    described = json.dumps([[shape, str(dtype).removeprefix("torch.")] for shape, dtype in outputs])
    return torch.ops.anyshard.run_step(list(inputs), len(_steps) - 1, described)


def _run_step(inputs: list[Tensor], step: int, outputs: str) -> list[Tensor]:
    addresses = {x.untyped_storage().data_ptr() for x in inputs}
    results = []
    for result in _steps[step](inputs):
        is_new = result.untyped_storage().data_ptr() not in addresses and not result.storage_offset()
        results.append(result.contiguous() if is_new else result.clone(memory_format=torch.contiguous_format))
        addresses.add(result.untyped_storage().data_ptr())
    return results


def _trace_step(inputs: list[Tensor], step: int, outputs: str) -> list[Tensor]:
    return [inputs[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in json.loads(outputs)]


def refusal(what: str, remedy: str = "do that outside the compiled function") -> NotImplementedError:
    return NotImplementedError(f"torch.compile cannot trace {what}: {remedy}")


_library = torch.library.Library("anyshard", "FRAGMENT")
_library.define("run_step(Tensor[] inputs, int step, str outputs) -> Tensor[]")
_library.impl("run_step", _run_step, "CompositeExplicitAutograd")
torch.library.register_fake("anyshard::run_step", _trace_step, lib=_library)
_torch.keep_in_order(_library, "anyshard::run_step")
