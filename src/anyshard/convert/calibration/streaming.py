"""Runs a float32 model straight from its files, with a slab of one matrix in memory at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from anyshard.convert.calibration.intercepting import Product, forward_replaced, products_through
from anyshard.convert.formats.reader import Recipe, WeightReader, read_remaining
from anyshard.models.isolation import no_warnings, own_generator
from anyshard.models.matrices import matrices_to_quantize, output_layers
from anyshard.models.skeleton import assign, build_twin
from anyshard.models.survey import LARGE_TABLE, Survey, join, numbered_layer_of
from anyshard.quant import PackedWeight

_SLAB_WEIGHTS = 1 << 22


class StreamedModel:
    """Its own copy of a skeleton, which holds only the small weights, such as those of norms."""

    def __init__(self, skeleton: PreTrainedModel, weights: WeightReader) -> None:
        self.skeleton, self._weights = skeleton, weights
        self.model = build_twin(skeleton, torch.float32).requires_grad_(False)
        self._floats = torch.empty(0, dtype=torch.float32)
        self.layers_with_weights: set[nn.Module] = set()  # which hold a large one only while they are called
        self.matrices = matrices_to_quantize(skeleton)
        self._output_layers = output_layers(skeleton, self.matrices)
        self._embeddings = Survey(skeleton).embeddings
        streamed = {each.parameter for each in self.matrices.values()}
        streamed |= {join(name, "weight") for name in self._embeddings}
        for name, parameter in list(self.model.named_parameters(remove_duplicate=False)):
            if name in streamed:
                assign(self.model, name, _stand_in(parameter))
            elif parameter.numel() >= LARGE_TABLE and (layer := numbered_layer_of(name)):
                self._hold_only_during(self.model.get_submodule(layer), name)
        read_remaining(self.model, weights)

    def _hold_only_during(self, layer: nn.Module, name: str) -> None:
        """For a large weight that the model's own code reads."""
        stand_in = _stand_in(self.model.get_parameter(name))

        def read(*_: object) -> None:
            assign(self.model, name, nn.Parameter(self._weights.floats(name, torch.float32), requires_grad=False))

        assign(self.model, name, stand_in)
        layer.register_forward_pre_hook(read)
        layer.register_forward_hook(lambda *_: assign(self.model, name, stand_in), always_call=True)
        self.layers_with_weights.add(layer)

    def logits(self, ids: Tensor, product: Product | None = None) -> Tensor:
        """Runs the model on a batch of ids. `product` takes the place of `multiply`."""
        with self.intercepted(product or self.multiply):
            return self.forward(ids)

    def forward(self, ids: Tensor) -> Tensor:
        """The same, within `intercepted`."""
        return self.model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    @contextmanager
    def intercepted(self, product: Product) -> Iterator[None]:
        """Within it, the model's modules read their weights from the files."""
        with ExitStack() as stack:
            stack.enter_context(_undisturbed())
            stack.enter_context(products_through(product, self.model, self.matrices))
            for name in self._embeddings:
                embedding = self.model.get_submodule(name)
                stack.enter_context(forward_replaced(embedding, partial(self._look_up, name, embedding)))
            yield

    def run_to_output_layer(self, ids: Tensor, product: Product, finish: Callable[[str, Tensor], None]) -> None:
        """Gives `finish` the output layer's name and input, and spares the logits, which can be very large."""

        def until_output_layer(name: str, expert: int | None, x: Tensor) -> Tensor:
            if name not in self._output_layers:
                return product(name, expert, x)
            finish(name, x)
            raise _Finished

        with suppress(_Finished), torch.no_grad():
            self.logits(ids, until_output_layer)

    def slabs(self, name: str, expert: int | None) -> Iterator[Tensor]:
        """A matrix's output channels, some at a time, in their stored dtype."""
        matrix = self.matrices[name]
        step = max(1, _SLAB_WEIGHTS // max(1, matrix.inputs))
        for start in range(0, max(1, matrix.outputs), step):
            yield self.rows(name, expert, range(start, min(start + step, matrix.outputs)))

    def float_slabs(self, name: str, expert: int | None) -> Iterator[Tensor]:
        """The same in float32. Each lasts until the next is read, as they share their memory."""
        for slab in self.slabs(name, expert):
            if slab.dtype is not torch.float32:
                if len(self._floats) < slab.numel():
                    self._floats = torch.empty(slab.numel(), dtype=torch.float32)
                slab = self._floats[: slab.numel()].view(slab.shape).copy_(slab)
            yield slab

    def rows(self, name: str, expert: int | None, rows: range) -> Tensor:
        matrix = self.matrices[name]
        wanted = [(rows.start, rows.stop)] if rows.step == 1 else [(row, row + 1) for row in rows]
        return self._weights.matrix_floats(matrix, expert, wanted, range(matrix.inputs))

    def packed(self, name: str, expert: int | None, recipe: Recipe) -> PackedWeight:
        return self._weights.packed(self.matrices[name], recipe, expert=expert)

    def multiply(self, name: str, expert: int | None, x: Tensor) -> Tensor:
        """The float product. Its backward pass reads the weight again."""
        return _StreamedProduct.apply(x, partial(self.float_slabs, name, expert))

    def multiply_into(self, name: str, expert: int | None, rows: Tensor, out: Tensor) -> None:
        """The same outside autograd, with no copy of a large result."""
        start = 0
        for slab in self.float_slabs(name, expert):
            torch.mm(rows, slab.T, out=out.narrow(1, start, len(slab)))
            start += len(slab)

    def _look_up(self, name: str, embedding: Any, input: Tensor) -> Tensor:
        ids, places = input.unique(return_inverse=True)
        if len(ids) and not 0 <= ids[0] <= ids[-1] < embedding.num_embeddings:
            raise IndexError(f"an id is outside the {embedding.num_embeddings} rows of {name}")
        wanted = [(each, each + 1) for each in ids.tolist()]
        rows = self._weights.floats(join(name, "weight"), torch.float32, {0: wanted})
        rows = rows.requires_grad_(torch.is_grad_enabled())[places]
        return rows if type(embedding) is nn.Embedding else rows * embedding.embed_scale


class _Finished(Exception):
    """Leaves the model's `forward` early."""


class _StreamedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slabs: Callable[[], Iterable[Tensor]]) -> Tensor:
        ctx.slabs = slabs
        return torch.cat([functional.linear(x, slab) for slab in slabs()], dim=-1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, None]:
        grad_x, start = torch.zeros(()), 0
        for slab in ctx.slabs():
            grad_x = grad_x + grads[0].narrow(-1, start, len(slab)) @ slab
            start += len(slab)
        return grad_x, None


def _stand_in(parameter: Tensor) -> nn.Parameter:
    """Has the weight's shape and takes no memory. Code that reads it after all gets NaN, and no plausible number."""
    return nn.Parameter(torch.full((), torch.nan, dtype=torch.float32).expand(parameter.shape), requires_grad=False)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps the caller's autocast and random numbers from the model, and the model's warnings from the caller."""
    with torch.autocast("cpu", enabled=False), own_generator(), no_warnings():
        yield
