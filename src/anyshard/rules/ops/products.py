"""Matrix products, and batches of linear algebra."""

from anyshard.rules.call import Call
from anyshard.rules.notation import rule_from
from anyshard.rules.registry import rule, text_rule
from anyshard.rules.sharding import Rule

text_rule("dot vdot", "k, k ->", reduce="sum")
text_rule("mv", "m k, k -> m", reduce="sum")
text_rule("mm", "m k, k n -> m n", reduce="sum")
text_rule("bmm", "b m k, b k n -> b m n", reduce="sum")
text_rule("addmv", "~ m, m k, k -> m", reduce="sum", once=("self",))
text_rule("addmm", "~ m n, m k, k n -> m n", reduce="sum", once=("self",))
text_rule("baddbmm", "~ b m n, b m k, b k n -> b m n", reduce="sum", once=("self",))
text_rule("addbmm", "~ m n, b m k, b k n -> m n", reduce="sum", once=("self",))
text_rule("addr", "~ m n, m, n -> m n")

# Kernels that report a failure in an output, or that cannot fail.
text_rule(
    "linalg_cholesky_ex linalg_inv_ex linalg_lu linalg_lu_factor_ex linalg_qr geqrf linalg_matrix_exp "
    "_linalg_det _linalg_slogdet",
    "... _ _ -> ...",
)
text_rule("linalg_solve_triangular cholesky_solve", "... _ _, ... _ _ -> ...", filler=1)


@rule("_linalg_svd _linalg_eigh linalg_eig")
def _may_not_converge(call: Call) -> Rule:
    return rule_from("... _ _ -> ...", call, fallible=call.signature.tensors)
