"""Keeps equal what each rank of a split model has a copy of: plain parameters, buffers and training modes."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard._buffers import copyable, fingerprint
from anyshard.distributed import MeshContext

_ALWAYS_HASHED_BYTES = 1 << 18
_SAMPLE_SIZE = 4096
_ROUNDING = 1e-2  # of a tensor's largest value. Other CPUs or thread counts explain less than this.


class _Hashed(NamedTuple):
    marks: tuple[int, ...]  # while these stay the same, the tensor is taken to be unchanged
    digest: int


def mark_as_per_rank(module: nn.Module) -> None:
    """Says that the plain tensors in a module and below it are this rank's part, and no copies."""
    for each in module.modules():
        vars(each)["_is_per_rank"] = True


class Replicas:
    def __init__(self, model: nn.Module, context: MeshContext) -> None:
        self.model, self._context = model, context
        self._large: dict[str, _Hashed] = {}

    def digest(self) -> int:
        """A hash of all the copies on this rank."""
        return fingerprint([torch.tensor([*self._digests().values(), *self._modes().values()])])

    def adopt_first(self, is_too_late: bool = False) -> None:
        """Gives every rank the first one's copies. It warns if they differed by more than rounding.

        It raises instead if the call may have used them already, as a compiled one may.
        """
        for difference in filter(None, [self._adopt_tensors(), self._adopt_modes()]):
            if is_too_late:
                raise ValueError(f"{difference}, but too late for this compiled call")
            warnings.warn(difference, stacklevel=1)

    def _adopt_modes(self) -> str | None:
        first, *others = self._context.all_gather_json(self._modes())
        if any(modes[name] != first[name] for modes in others for name in modes.keys() & first.keys()):
            for name, module in self.model.named_modules():
                module.training = first.get(name, module.training)
            return "only some ranks of a split model have called train() or eval(). All now have rank 0's mode"
        return None

    def _modes(self) -> dict[str, bool]:
        return {name: module.training for name, module in self.model.named_modules()}

    def _adopt_tensors(self) -> str | None:
        context, tensors = self._context, dict(self._tensors())
        context.require_same_entries("the model", {name: f"{tuple(x.shape)} {x.dtype}" for name, x in tensors.items()})
        digests_by_rank = context.all_gather_json(self._digests())
        far_apart = []
        for name in digests_by_rank[0]:
            if len({digests[name] for digests in digests_by_rank}) > 1:
                with torch.inference_mode(tensors[name].is_inference()):
                    own = tensors[name].data.clone()
                    context.broadcast(tensors[name].data)
                if not _is_rounding_of(own, tensors[name].data):
                    far_apart.append(name)
        self._large.clear()
        if names := [name for each in context.all_gather_json(far_apart) for name in each]:
            return (
                f"{len(set(names))} tensor(s) of a split model differed between its ranks, such as {names[0]}. "
                "All now have rank 0's"
            )
        return None

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self.model.named_modules():
            if "_is_per_rank" not in vars(module):
                for name, member in _torch.own_tensors(module):
                    if member is None:
                        continue
                    tensor = _torch.unwrapped(member)
                    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
                        yield f"{prefix}.{name}".lstrip("."), tensor

    def _digests(self) -> dict[str, int]:
        tensors = dict(self._tensors())
        digests = {name: self._digest_on_cpu(name, x) for name, x in tensors.items() if x.is_cpu}
        # A device adds up the bits itself, so that one small copy serves all its tensors.
        if sums := {name: _sum_of_bits(x).to(self._context.device) for name, x in tensors.items() if not x.is_cpu}:
            digests |= dict(zip(sums, torch.stack(list(sums.values())).tolist()))
        return digests

    def _digest_on_cpu(self, name: str, tensor: Tensor) -> int:
        if tensor.nbytes <= _ALWAYS_HASHED_BYTES or tensor.is_inference():
            return fingerprint([tensor])
        # A write through `.data` leaves the version as it was, so a sample is read too.
        sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLE_SIZE | 1]
        marks = (tensor.data_ptr(), _torch.version(tensor), fingerprint([sample]))
        if name not in self._large or self._large[name].marks != marks:
            self._large[name] = _Hashed(marks, fingerprint([tensor]))
        return self._large[name].digest


def _sum_of_bits(tensor: Tensor) -> Tensor:
    return copyable(torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()).sum()


def _is_rounding_of(a: Tensor, b: Tensor) -> bool:
    if not a.is_floating_point():
        return a.equal(b)
    return bool((a.float() - b.float()).abs().max() <= _ROUNDING * b.float().abs().max())
