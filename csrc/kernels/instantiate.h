// Builds the table of kernels from what an instruction set's file defines:
//
//   kTileRows, kTileVectors   the register tile
//   kWideTileRows, kWideTileVectors   that for wide groups
//   kWideStreamRows           the most rows for which wide groups are read where they are stored
//   kStreams                  how many parts of a weight a thread should read at once
//   kSumLimit                 the largest value that a lane of `dot`'s sum can hold
//   kDotBits                  the widest unsigned code that `dot` takes
//   dot(sum, codes, quad)     adds 4 unsigned codes times 4 signed activations to each 32-bit lane of sum
//   widen(sum)                that sum as int32
//   dot_pairs(sum, a, b)      adds 2 products of int16 to each 32-bit lane of sum
//   widen_bytes(from)         int8 to a vector of int16
//   widen_shorts(from)        uint16 to a vector of uint32
//   store_bytes(to, block)    32 signed numbers, in vectors of 32 bits each, to int8
//   load_table(from)          16 bytes, for `look_up`
//   look_up(table, indices)   a byte for each index below 16
//   opaque(value)             the value, which the compiler must keep and not compute again in other ways
//   multiply_add(a, b, c)     a * b + c
//   load_halves(from)         fp16 to float
//
// One whose `dot` takes bytes and sums in 32 bits may build a second table, with Winograd's inner product.
// One that defines ANYSHARD_MATRIX_DOT has `dot_matrix` too, for 2 channels by 2 rows by 8 columns.
#pragma once

#include "attention/attend.h"
#include "attention/heads.h"
#include "elementwise.h"
#include "matmul/activations.h"
#include "matmul/decode.h"
#include "matmul/encode.h"
#include "matmul/feedback.h"
#include "matmul/multiply.h"
#include "norm.h"
#include "wide_product.h"

namespace anyshard {
namespace {

template <bool HasWinograd = false>
constexpr Kernels kKernels = {tiling_of<HasWinograd>,
                              quantize_tile<HasWinograd>,
                              multiply<HasWinograd>,
                              rotate_panel,
                              fit_panel,
                              encode_panel,
                              pack_panel,
                              decode_panel,
                              dequantize_channel,
                              feed_back_panel,
                              apply_rope,
                              round_query,
                              write_slot,
                              attend,
                              merge,
                              activate,
                              normalize,
                              add_scaled,
                              soft_cap,
                              exponentiate,
                              find_largest,
                              multiply_wide};

}  // namespace
}  // namespace anyshard
