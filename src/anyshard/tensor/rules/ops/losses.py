"""Losses. A mean is taken over the global count, whatever each rank holds."""

from typing import Any

from torch import Tensor

from anyshard.tensor.rules.call import Call
from anyshard.tensor.rules.ops.pointwise import pointwise
from anyshard.tensor.rules.registry import as_torch_decomposes, rule
from anyshard.tensor.rules.sharding import Decomposition, Rule

_NONE, _MEAN, _SUM = range(3)  # the values of ATen's `reduction` argument


def _with_reduction(call: Call, args: tuple[Any, ...], reduction: int) -> Tensor:
    """Runs the call's op on `args`, but with another reduction."""
    return call.op(**dict(zip(call.signature.positional, args)) | {"reduction": reduction})


@rule("mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _elementwise_loss(call: Call) -> Rule | Decomposition:
    if call["reduction"] == _NONE:
        return pointwise(call, may_raise_on=("self", "target") if call.name == "binary_cross_entropy" else ())
    reduce = Tensor.mean if call["reduction"] == _MEAN else Tensor.sum
    return Decomposition(lambda *args: reduce(_with_reduction(call, args, _NONE)))


@rule("""
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward
""")
def _elementwise_loss_backward(call: Call) -> Rule | Decomposition:
    if call["reduction"] != _MEAN:
        return pointwise(call)

    def backward(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
        return _with_reduction(call, (grad / max(x.numel(), 1), x, *rest), _SUM)

    return Decomposition(backward)


rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")(as_torch_decomposes)


@rule("multi_margin_loss multilabel_margin_loss_forward multi_margin_loss_backward multilabel_margin_loss_backward")
def _margin_loss(call: Call) -> Rule | Decomposition:
    x = call["self"]
    if x.ndim != 2 or not x.shape[0]:
        return Rule({}, [()])  # a single sample needs all of its classes
    if call["reduction"] == _NONE:
        return Rule({slot: ["n"] for slot in call.operands if slot != "weight"}, [["n"]], may_raise_on=("target",))
    scale = 1 / x.shape[0] if call["reduction"] == _MEAN else 1

    def forward(*args: Any) -> Any:
        losses = _with_reduction(call, args, _NONE)
        return losses.sum() * scale if isinstance(losses, Tensor) else (losses[0].sum() * scale, losses[1])

    def backward(grad: Tensor, *rest: Any) -> Tensor:
        return _with_reduction(call, ((grad * scale).expand(x.shape[0]), *rest), _NONE)

    return Decomposition(backward if "backward" in call.name else forward)
