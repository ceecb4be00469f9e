#include "embedding.h"

#include <algorithm>
#include <bit>

#include "bfloat16.h"
#include "checks.h"

namespace anyshard {
namespace {

float from_half(uint16_t half) {
  const uint32_t rest = half & 0x7fff, sign = static_cast<uint32_t>(half >> 15) << 31;
  // Subnormals go through an integer, as a thread may be set to read subnormal floats as zeros.
  if (rest < 0x400) return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(rest * 0x1p-24f));
  const uint32_t exponent_offset = rest < 0x7c00 ? 127 - 15 : 255 - 31;
  return std::bit_cast<float>(sign | ((rest << 13) + (exponent_offset << 23)));
}

}  // namespace

void Embedding::check(int64_t rank, int64_t ranks, int64_t width) const {
  const bool is_split = rows.size() != 1;
  check_counts(rows, is_split ? ranks : 1);
  const int64_t own_rows = rows[is_split ? rank : 0];
  if (const auto* packed = std::get_if<PackedWeight>(&table)) {
    const Format& f = packed->format;
    require(f.n == own_rows && f.k == width && f.lead == 0, "an embedding has the wrong size");
    require(!packed->column_order, "an embedding cannot be permuted");
  } else {
    const auto* halves = std::get_if<HalfTable>(&table);
    const int64_t size = halves ? halves->bits.size() : std::get<std::span<const float>>(table).size();
    require(size == own_rows * width, "an embedding has the wrong size");
  }
}

void Embedding::read_row(const Kernels& kernels, int64_t own_row, int64_t width, float* out) const {
  if (const auto* packed = std::get_if<PackedWeight>(&table)) {
    kernels.dequantize_channel(*packed, own_row, out);
  } else if (const auto* halves = std::get_if<HalfTable>(&table)) {
    const uint16_t* bits = halves->bits.data() + own_row * width;
    for (int64_t i = 0; i < width; ++i) out[i] = halves->is_bfloat16 ? from_bfloat16(bits[i]) : from_half(bits[i]);
  } else {
    std::copy_n(std::get<std::span<const float>>(table).data() + own_row * width, width, out);
  }
  for (int64_t i = 0; i < width; ++i) out[i] *= scale;
}

}  // namespace anyshard
