// The tensors of a quantized weight, checked against its format.
#pragma once

#include "buffer.h"
#include "kernels/kernel_set.h"

namespace anyshard {

inline PackedWeight packed_weight(const Format& format, const Buffer& codes, const Buffer& scales) {
  return {format, codes.elements<uint32_t>(DType::kInt32, code_count(format)),
          scales.elements<uint16_t>(DType::kInt16, scale_count(format))};
}

}  // namespace anyshard
