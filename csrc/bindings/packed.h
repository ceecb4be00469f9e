// The tensors of a quantized weight, checked against its format.
#pragma once

#include "buffer.h"
#include "checks.h"
#include "kernels/kernel_set.h"

namespace anyshard {

class PackedBuffers {
 public:
  // `column_scales` is None unless the weight is rotated.
  PackedBuffers(nb::handle codes, nb::handle scales, nb::handle column_scales)
      : all{Buffer(codes, "the tensor of codes"), Buffer(scales, "the tensor of scales")} {
    if (!column_scales.is_none()) all.emplace_back(column_scales, "the tensor of column scales");
  }

  const Buffer& codes() const { return all[0]; }

  // Of a stack of weights, it gives the first.
  PackedWeight weight(const Format& format, int64_t stacked = 1) const {
    const auto halves = [&](const Buffer& buffer, int64_t count) {
      return buffer.elements<uint16_t>(DType::kInt16, checked_product({stacked, count}));
    };
    return {format, codes().elements<uint32_t>(DType::kInt32, checked_product({stacked, code_count(format)})),
            halves(all[1], scale_count(format)), all.size() > 2 ? halves(all[2], column_scale_count(format)) : nullptr};
  }

  std::vector<Buffer> all;
};

}  // namespace anyshard
