"""Linear and embedding layers that hold a rank's part of a weight, and compute on plain tensors.

Each has either a sharded `weight`, or a `kernel`: any module that applies this rank's part of it.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from anyshard.comm import MeshContext
from anyshard.layout import Partial, total
from anyshard.parallel.tensor.block import Block
from anyshard.parallel.tensor.crossings import gather, leave
from anyshard.parallel.tensor.split import Split
from anyshard.rules import as_indices
from anyshard.tensor import take


class _SplitLayer(nn.Module):
    weight: Any
    bias: Any

    def __init__(
        self, context: MeshContext, split: Split, weight: Tensor | nn.Module, bias: Tensor | None = None
    ) -> None:
        super().__init__()
        self.context, self.split, self.used = context, split, split.used[context.rank]
        self.kernel = weight if isinstance(weight, nn.Module) else None
        self.register_parameter("weight", None if isinstance(weight, nn.Module) else weight)  # type: ignore[arg-type]
        self.register_parameter("bias", bias)  # type: ignore[arg-type]
        self.width, self.places = split.seen[context.rank]
        self.has_blanks = self.width != total(self.used)

    def _own(self, parameter: Any, dim: int) -> Tensor:
        if self.split.runs is not None:
            return parameter.to_local()
        return take(parameter.to_local(grad_placements=[Partial()]), dim, self.used)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.kernel is not None and not keep_vars:
            raise NotImplementedError(
                "a split quantized model has no state dict. Write a folder with `anyshard quantize`, which "
                "loads on any number of ranks"
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def extra_repr(self) -> str:
        return f"{total(self.used)} of {self.split.size} features on rank {self.context.rank}"


class ColumnLinear(_SplitLayer):
    """Computes this rank's output features. With `gathers`, every rank then gets all of them."""

    def __init__(
        self, block: Block, split: Split, weight: Tensor | nn.Module, bias: Tensor | None, *,
        transposed: bool = False, gathers: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(block.context, split, weight, bias)
        self.block, self.transposed, self.gathers = block, transposed, gathers

    def forward(self, input: Tensor) -> Tensor:
        x = self.block.enter(input, self.training)
        bias = None if self.bias is None else self._own(self.bias, 0)
        if self.kernel is None:
            weight = self._own(self.weight, int(self.transposed))
            y = functional.linear(x, weight.T if self.transposed else weight, bias)
        else:
            y = self.kernel(x) if bias is None else self.kernel(x) + bias
        if self.gathers:
            assert self.split.runs is not None
            self.block.close()
            return gather(y, self.context, -1, self.split.runs)
        if self.has_blanks:
            return y.new_zeros(*y.shape[:-1], self.width).index_copy(-1, as_indices(self.places, y.device), y)
        return y


class RowLinear(_SplitLayer):
    """Takes this rank's input features, and returns the whole output. The bias is a plain parameter."""

    def __init__(
        self, block: Block, split: Split, weight: Tensor | nn.Module, bias: Tensor | None, *,
        transposed: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(block.context, split, weight, bias)
        self.block, self.transposed = block, transposed

    def forward(self, input: Tensor) -> Tensor:
        x = take(input, -1, self.places) if self.has_blanks else input
        if self.kernel is None:
            weight = self.weight.to_local()
            y = functional.linear(x, weight if not self.transposed else weight.T)
        else:
            y = self.kernel(x)
        y = self.block.leave(y)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class VocabEmbedding(_SplitLayer):
    """Looks up the ids whose rows this rank holds, and adds the ranks' results."""

    def __init__(
        self, context: MeshContext, split: Split, weight: Tensor | nn.Module, width: int, padding_idx: int | None
    ) -> None:
        super().__init__(context, split, weight)
        self.num_embeddings, self.embedding_dim, self.padding_idx = split.size, width, padding_idx

    def forward(self, input: Tensor) -> Tensor:
        if (outside := (input < 0) | (input >= self.num_embeddings)).any():
            raise IndexError(f"id {int(input[outside][0])} is outside the vocabulary of {self.num_embeddings}")
        start, stop = self.used[0] if self.used else (0, 0)
        mine = (input >= start) & (input < stop)
        ids = input[mine] - start
        if self.kernel is None:
            padding = self.padding_idx - start if self.padding_idx in range(start, stop) else None  # type: ignore[operator]
            rows = functional.embedding(ids, self.weight.to_local(), padding)
        else:
            rows = self.kernel(ids)
        return leave(rows.new_zeros(*input.shape, self.embedding_dim).index_put((mine,), rows), self.context)
