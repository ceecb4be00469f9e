// Builds the table of kernels from what an instruction set's file defines:
//
//   kTileRows, kTileVectors   the register tile
//   kStreams                  how many parts of a weight a thread should read at once
//   kSumLimit                 the largest value that a lane of `dot`'s sum can hold
//   kDotBits                  the widest unsigned code that `dot` takes
//   dot(sum, codes, quad)     adds 4 unsigned codes times 4 signed activations to each 32-bit lane of sum
//   widen(sum)                that sum as int32
//   dot_pairs(sum, a, b)      adds 2 products of int16 to each 32-bit lane of sum
//   widen_bytes(from)         int8 to a vector of int16
//   multiply_add(a, b, c)     a * b + c
//   load_halves(from)         fp16 to float
#pragma once

#include "attention/attend.h"
#include "elementwise.h"
#include "matmul/activations.h"
#include "matmul/decode.h"
#include "matmul/encode.h"
#include "matmul/feedback.h"
#include "matmul/multiply.h"
#include "wide_product.h"

namespace anyshard {
namespace {

constexpr Kernels kKernels = {kTileRows, kBandRows,    tasks_per_band, quantize_tile, multiply,        rotate_panel,
                              fit_panel, encode_panel, pack_panel,     decode_block,  feed_back_panel, attend,
                              merge,     activate,     soft_cap,       exponentiate,  find_largest,    multiply_wide};

}  // namespace
}  // namespace anyshard
