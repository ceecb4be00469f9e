// The buffers of a quantized weight, checked against its format.
#pragma once

#include "buffer.h"
#include "checks.h"
#include "kernels/kernel_set.h"

namespace anyshard {

class PackedBuffers {
 public:
  // `column_scales` is None unless the weight is rotated, and `column_order` unless it is permuted.
  PackedBuffers(nb::handle codes, nb::handle scales, nb::handle column_scales, nb::handle column_order)
      : all{Buffer(codes, "the tensor of codes"), Buffer(scales, "the tensor of scales")},
        is_rotated_(!column_scales.is_none()),
        is_permuted_(!column_order.is_none()) {
    require(!(is_rotated_ && is_permuted_), "a weight cannot be both rotated and permuted");
    if (is_rotated_) all.emplace_back(column_scales, "the tensor of column scales");
    if (is_permuted_) all.emplace_back(column_order, "the column order");
  }

  const Buffer& codes() const { return all[0]; }

  // Of a stack of weights, it gives the first.
  PackedWeight weight(const Format& format, int64_t stacked = 1) const {
    const auto of_all = [&](int64_t count) { return checked_product({stacked, count}); };
    return {format, codes().elements<uint32_t>(DType::kInt32, of_all(code_count(format))),
            all[1].elements<uint16_t>(DType::kInt16, of_all(scale_count(format))),
            is_rotated_ ? all[2].elements<uint16_t>(DType::kInt16, of_all(column_scale_count(format))) : nullptr,
            is_permuted_ ? all[2].elements<int32_t>(DType::kInt32, of_all(format.k)) : nullptr};
  }

  // The panels from `first_panel` on, of the first in a stack of weights that each have `stored_panels`.
  PackedWeight part(const Format& format, int64_t stacked, int64_t first_panel, int64_t stored_panels) const {
    require(is_size(first_panel) && first_panel + ceil_div(format.n, kPanel) <= stored_panels,
            "the channels reach outside the stored panels");
    Format stored = format;
    stored.n = checked_product({stored_panels, kPanel});
    PackedWeight own = skip_panels(weight(stored, stacked), first_panel);
    own.format = format;
    return own;
  }

  std::vector<Buffer> all;

 private:
  bool is_rotated_, is_permuted_;
};

}  // namespace anyshard
