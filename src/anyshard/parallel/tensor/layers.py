"""Linear and embedding layers that hold a rank's part of a weight, and compute on plain tensors.

Each has either a sharded `weight`, or a `kernel`: a module that applies this rank's part, such as a quantized one.
A `transposed` weight has the shape (inputs, outputs).
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from anyshard.comm import MeshContext
from anyshard.layout import Partial, total
from anyshard.parallel.tensor.mappings import gather_from_region, reduce_from_region
from anyshard.parallel.tensor.region import Region
from anyshard.parallel.tensor.split import Split
from anyshard.rules import as_indices
from anyshard.tensor import ShardedTensor, take


class _SplitLayer(nn.Module):
    weight: ShardedTensor  # None where there is a kernel

    def __init__(
        self, context: MeshContext, split: Split, weight: nn.Parameter | nn.Module, bias: nn.Parameter | None = None
    ) -> None:
        super().__init__()
        self.context, self.split = context, split
        self.used, self.padded = split.used[context.rank], split.padded[context.rank]
        self.is_padded = self.padded.size != total(self.used)
        self.kernel = weight if isinstance(weight, nn.Module) else None
        self.register_parameter("weight", None if isinstance(weight, nn.Module) else weight)
        self.register_parameter("bias", bias)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.kernel is not None and not keep_vars:
            raise NotImplementedError(
                "a split quantized model has no state dict. Write a folder with `anyshard quantize`, which "
                "loads on any number of ranks"
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def extra_repr(self) -> str:
        return f"{total(self.used)} of {self.split.size} features on rank {self.context.rank}"


class ColumnParallelLinear(_SplitLayer):
    """Computes this rank's output features. With `gather_output`, every rank then gets all of them."""

    bias: ShardedTensor | None

    def __init__(
        self,
        region: Region,
        split: Split,
        weight: nn.Parameter | nn.Module,
        bias: nn.Parameter | None,
        *,
        transposed: bool = False,
        gather_output: bool = False,
    ) -> None:
        super().__init__(region.context, split, weight, bias)
        self.region, self.transposed, self.gather_output = region, transposed, gather_output

    def forward(self, input: Tensor) -> Tensor:
        y = self._apply_own_part(self.region.enter(input, self.training))
        if self.gather_output:
            assert self.split.runs is not None
            self.region.close()
            return gather_from_region(y, self.context, -1, self.split.runs)
        if self.is_padded:
            zeros = y.new_zeros(*y.shape[:-1], self.padded.size)
            return zeros.index_copy(-1, as_indices(self.padded.real, y.device), y)
        return y

    def _apply_own_part(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self._own_part(self.bias, dim=0)
        if self.kernel is not None:
            return self.kernel(x) if bias is None else self.kernel(x) + bias
        if self.transposed:
            return functional.linear(x, self._own_part(self.weight, dim=1).T, bias)
        return functional.linear(x, self._own_part(self.weight, dim=0), bias)

    def _own_part(self, parameter: ShardedTensor, dim: int) -> Tensor:
        if self.split.runs is not None:
            return parameter.to_local()
        # Ranks share features, so each holds the whole parameter, and their gradients add up.
        return take(parameter.to_local(grad_placements=[Partial()]), dim, self.used)


class RowParallelLinear(_SplitLayer):
    """Takes this rank's input features, and returns the whole output. The bias is a plain parameter."""

    bias: nn.Parameter | None

    def __init__(
        self,
        region: Region,
        split: Split,
        weight: nn.Parameter | nn.Module,
        bias: nn.Parameter | None,
        *,
        transposed: bool = False,
    ) -> None:
        super().__init__(region.context, split, weight, bias)
        self.region, self.transposed = region, transposed

    def forward(self, input: Tensor) -> Tensor:
        x = take(input, -1, self.padded.real) if self.is_padded else input
        if self.kernel is None:
            weight = self.weight.to_local()
            y = functional.linear(x, weight.T if self.transposed else weight)
        else:
            y = self.kernel(x)
        y = self.region.reduce(y)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class VocabParallelEmbedding(_SplitLayer):
    """Looks up the ids whose rows this rank holds, and adds the ranks' results."""

    def __init__(
        self,
        context: MeshContext,
        split: Split,
        weight: nn.Parameter | nn.Module,
        embedding_dim: int,
        padding_idx: int | None,
    ) -> None:
        super().__init__(context, split, weight)
        self.num_embeddings, self.embedding_dim, self.padding_idx = split.size, embedding_dim, padding_idx

    def forward(self, input: Tensor) -> Tensor:
        outside = (input < 0) | (input >= self.num_embeddings)
        if outside.any():
            raise IndexError(f"id {int(input[outside][0])} is outside the vocabulary of {self.num_embeddings}")
        start, stop = self.used[0] if self.used else (0, 0)
        is_local = (input >= start) & (input < stop)
        local_ids = input[is_local] - start
        if self.kernel is not None:
            rows = self.kernel(local_ids)
        elif self.padding_idx is not None and start <= self.padding_idx < stop:
            rows = functional.embedding(local_ids, self.weight.to_local(), self.padding_idx - start)
        else:
            rows = functional.embedding(local_ids, self.weight.to_local())
        addend = rows.new_zeros(*input.shape, self.embedding_dim).index_put((is_local,), rows)
        return reduce_from_region(addend, self.context)
