// The tensors of a quantized weight, checked against its format.
#pragma once

#include "buffer.h"
#include "checks.h"
#include "kernels/kernel_set.h"

namespace anyshard {

// Of a stack of weights, it gives the first.
inline PackedWeight packed_weight(const Format& format, const Buffer& codes, const Buffer& scales,
                                  int64_t stacked = 1) {
  return {format, codes.elements<uint32_t>(DType::kInt32, checked_product({stacked, code_count(format)})),
          scales.elements<uint16_t>(DType::kInt16, checked_product({stacked, scale_count(format)}))};
}

}  // namespace anyshard
