"""Matrix products, and batches of linear algebra."""

from functools import partial
from typing import Any

import torch

from anyshard.rules.call import Call
from anyshard.rules.notation import rule_from
from anyshard.rules.registry import rule, text_rule
from anyshard.rules.sharding import Decomposition, Rule


def _product(text: str, call: Call) -> Rule | Decomposition:
    result = rule_from(text, call, reduce="sum", added_once=("self",) if text.startswith("~") else ())
    dtype, kept = call.first.dtype, result.outputs[0] or ()
    is_narrow = (
        dtype.is_floating_point and dtype.itemsize == 2 and all(x.dtype is dtype for x in call.operands.values())
    )
    summed = {
        slot: [d for d, label in enumerate(labels) if label and label not in kept]
        for slot, labels in result.inputs.items()
    }
    if (
        is_narrow
        and "out_dtype" not in call.arguments
        and any(x.is_sharded(summed[slot]) for slot, x in call.operands.items())
    ):
        # Rounding each rank's addend would lose what torch's wider accumulator keeps.
        op: Any = getattr(torch.ops.aten, call.name)
        return Decomposition(lambda *tensors, **options: op(*(x.float() for x in tensors), **options).to(dtype))
    return result


rule("dot vdot")(partial(_product, "k, k ->"))
rule("mv")(partial(_product, "m k, k -> m"))
rule("mm")(partial(_product, "m k, k n -> m n"))
rule("bmm")(partial(_product, "b m k, b k n -> b m n"))
rule("addmv")(partial(_product, "~ m, m k, k -> m"))
rule("addmm")(partial(_product, "~ m n, m k, k n -> m n"))
rule("baddbmm")(partial(_product, "~ b m n, b m k, b k n -> b m n"))
rule("addbmm")(partial(_product, "~ m n, b m k, b k n -> m n"))
text_rule("addr", "~ m n, m, n -> m n")
text_rule("_cdist_forward _euclidean_dist", "... m _, ... n _ -> ... m n")

# Kernels that report a failure in an output, or that cannot fail.
text_rule(
    "linalg_cholesky_ex linalg_inv_ex linalg_lu linalg_lu_factor_ex linalg_qr geqrf linalg_matrix_exp "
    "_linalg_det _linalg_slogdet",
    "... _ _ -> ...",
)
text_rule("linalg_solve_triangular cholesky_solve", "... _ _, ... _ _ -> ...", stand_in_value=1)


@rule("_linalg_svd _linalg_eigh linalg_eig")
def _may_not_converge(call: Call) -> Rule:
    return rule_from("... _ _ -> ...", call, may_raise_on=call.signature.tensors)
