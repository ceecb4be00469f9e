"""Matrix products, and batches of linear algebra."""

from functools import partial

import torch

from anyshard.tensor.rules.call import Arguments, Call, Slot
from anyshard.tensor.rules.notation import rule_from
from anyshard.tensor.rules.registry import decomposed, rule, text_rule
from anyshard.tensor.rules.sharding import KEEP_WHOLE, RANK_PRIVATE, Decomposition, Labels, Rule
from anyshard.tensor.rules.solution import LocalShards


def _product(text: str, call: Call) -> Rule | Decomposition:
    has_bias = text.startswith("~")
    product = rule_from(text, call, reduce="sum", added_once=("self",) if has_bias else ())
    dtype = call.first.dtype
    is_16_bit = (
        dtype.is_floating_point and dtype.itemsize == 2 and all(x.dtype is dtype for x in call.operands.values())
    )
    if is_16_bit and "out_dtype" not in call.arguments and _sums_over_sharded_dim(product, call):
        # Rounding each rank's addend would lose what torch's wider accumulator keeps.
        op = getattr(torch.ops.aten, call.name)
        return Decomposition(lambda *tensors, **options: op(*(x.float() for x in tensors), **options).to(dtype))
    return product


def _sums_over_sharded_dim(product: Rule, call: Call) -> bool:
    output_labels = product.outputs[0]
    assert output_labels is not RANK_PRIVATE
    for slot, operand in call.operands.items():
        labels = product.inputs[slot]
        summed = [dim for dim, label in enumerate(labels) if label is not KEEP_WHOLE and label not in output_labels]
        if operand.is_sharded(summed):
            return True
    return False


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
    "_linalg_det _linalg_slogdet linalg_ldl_factor_ex",
    "... _ _ -> ...",
)
text_rule("linalg_solve_triangular cholesky_solve", "... _ _, ... _ _ -> ...", stand_in_value=1)


@rule("_linalg_svd _linalg_eigh linalg_eig")
def _may_not_converge(call: Call) -> Rule:
    return rule_from("... _ _ -> ...", call, may_raise_on=call.signature.tensors)


@decomposed("cholesky")
def _cholesky(x: torch.Tensor, upper: bool) -> torch.Tensor:
    return torch.linalg.cholesky(x, upper=upper)


# Ones are a triangular matrix that can be inverted, and valid pivots.
text_rule("cholesky_inverse", "... _ _ -> ...", may_raise_on=("self",), stand_in_value=1)
text_rule("triangular_solve", "... _ _, ... _ _ -> ...", stand_in_value=1)
text_rule("linalg_householder_product", "... _ _, ... _ -> ...")
text_rule("lu_unpack", "... _ _, ... _ -> ...", may_raise_on=("LU_pivots",), stand_in_value=1)
text_rule(
    "linalg_lu_solve linalg_ldl_solve", "... _ _, ... _, ... _ _ -> ...", may_raise_on=("pivots",), stand_in_value=1
)
text_rule("linalg_pinv.atol_rtol_tensor", "... _ _, ..., ... -> ...", may_raise_on=("self",))


@rule("_cdist_backward")
def _distances_backward(call: Call) -> Rule:
    if 0 in call["grad"].shape:  # the result then does not broadcast
        return Rule({}, [()])
    return rule_from("... m _, ... m _, ... _ _, ... m _ -> ... m", call)


@rule("_linalg_solve_ex")
def _solve(call: Call) -> Rule | None:
    a, b = call["A"], call["B"]
    if call["check_errors"] or a.ndim < 2:  # a stand-in is singular
        return None
    has_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    solving = rule_from(f"... _ _, ... {'_' if has_vectors else '_ _'} -> ...", call)
    # The factors do not broadcast. A batch dim that they lack stays whole.
    solving.outputs = [solving.outputs[0], solving.inputs["A"][:-2]]
    return solving


@rule("_trilinear")
def _trilinear(call: Call) -> Rule:
    ndim = call.first.ndim + len(call["expand1"])
    inputs: dict[Slot, Labels] = {
        f"i{n}": [dim for dim in range(ndim) if dim not in call[f"expand{n}"]] for n in (1, 2, 3)
    }
    return Rule(inputs, [[dim for dim in range(ndim) if dim not in call["sumdim"]]], reduce="sum")


@rule("_grouped_mm")
def _grouped_product(call: Call) -> Rule:
    """A group's rows are given by offsets, so only the last dim of the second matrix is sharded."""
    a, b = call["self"], call["mat2"]
    output = [*[KEEP_WHOLE] * (2 if a.ndim == b.ndim else 1), "n"]
    has_fixed_columns = a.ndim <= b.ndim and not call.get("bias")

    def local(shards: LocalShards, args: Arguments) -> torch.Tensor:
        return call.op(**args | {name: _with_aligned_rows(args[name]) for name in ("self", "mat2")})

    inputs: dict[Slot, Labels] = {"mat2": [*[KEEP_WHOLE] * (b.ndim - 1), "n"]} if has_fixed_columns else {}
    return Rule(inputs, [output], local=local)


def _with_aligned_rows(x: torch.Tensor) -> torch.Tensor:
    """The kernel needs strides that are multiples of 16 bytes. Its results have those until they are wrapped."""
    unit = 16 // x.element_size()
    inner, outer = sorted(x.stride()[-2:])
    if inner == 1 and outer % unit == 0:
        return x
    return torch.nn.functional.pad(x.contiguous(), [0, -x.shape[-1] % unit])[..., : x.shape[-1]]
