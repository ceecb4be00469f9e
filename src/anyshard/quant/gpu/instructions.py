"""The PTX instructions that Triton has no word for."""

import triton
import triton.language as tl


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Byte i is that of the two words' eight which nibble i selects. From 8 on, its top bit is repeated instead."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def multiply_add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Each word is two float16. Given those one by one, LLVM pairs others, and spends more on shuffles."""
    return tl.inline_asm_elementwise(
        "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def in_register(VALUE: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """A constant that ptxas cannot tell for one, or it would move it into a register again for each use."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 one; mov.u32 one, %lanemask_eq; popc.b32 one, one; mul.lo.u32 $0, $1, one; }",
        "=r,r", [tl.full(like.shape, VALUE, tl.uint32)], tl.uint32, is_pure=True, pack=1,
    )  # fmt: skip
