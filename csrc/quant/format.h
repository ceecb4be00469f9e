// The packed weight format, which is the same on every CPU, and what a kernel set must provide.
//
// A weight is scale * (code - zero). Output channels come in panels of 16 and columns in blocks of 32.
//
//   codes   uint32 [panel][block][bits][16]   one word holds a field of 4 consecutive columns (a quad)
//   scales  fp16   [panel][group][1 or 2][16] the scale, then the zero point if there is one
//
// A code is split, low bits first, into planes of 8, 4, 2 and 1 bits (7 = 4 + 2 + 1). A plane of width p
// takes p words; quad q lies in its word q % p, at bit q / p * p of each byte.
#pragma once

#include <cstdint>

namespace anyshard {

constexpr int kPanel = 16;
constexpr int kBlock = 32;
constexpr int kQuads = kBlock / 4;

struct Format {
  int64_t n;
  int64_t blocks;
  int64_t group_blocks;
  int bits;
  bool zero_point;
};

// 32 activations of one row: value = scale * code.
struct ActivationBlock {
  int8_t codes[kBlock];
  float scale;
  // The block's sum, times minus the zero point when all groups share one, else times minus one.
  float offset;
};

// out[m][n] = x[m][k] * weight^T + bias, where x starts at column `lead` of the weight.
struct Product {
  Format format;
  const uint32_t* codes;
  const uint16_t* scales;
  const float* bias;  // may be null
  bool is_bfloat16;   // the type of x and out, which is otherwise float
  const void* x;
  int64_t m, k, lead;
  ActivationBlock* activations;  // m * blocks of scratch, laid out [row tile][block][row]
  void* out;
  int64_t out_stride;
};

// Float weights on their way to codes.
struct Encoding {
  Format format;
  const float* weights;  // [panel][k][16]
  int64_t k;
  float* scales;  // [panel][group][1 or 2][16]
  uint32_t* codes;
};

// One query against the cached tokens of one KV head.
struct Attention {
  const float *query, *keys, *values;
  int64_t width, tokens, key_stride, value_stride;
  float scaling, softcap;  // a cap of 0 is none
  const bool* allowed;     // one kind of mask or the other, or neither
  const float* added;
  float* scores;  // scratch, for the tokens rounded up to a multiple of 16
  float* out;
};

// Each function does one independent piece of work. None allocates or starts a thread.
struct Kernels {
  int tile_rows;
  int band_rows;
  int strip_channels;
  void (*quantize_tile)(const Product&, int64_t tile);
  void (*multiply)(const Product&, int64_t band, int64_t strip);
  void (*fit_panel)(const Encoding&, int64_t panel);
  void (*encode_panel)(const Encoding&, int64_t panel);
  void (*attend)(const Attention&);
  // x = activation(x) * gated, which may be null. The activation is SiLU, or else GELU in its tanh form.
  void (*activate)(float* x, const float* gated, int64_t count, bool is_silu);
};

// Internal linkage, so that the linker cannot pick a copy built for another instruction set.
namespace {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr float shared_zero(int bits) { return bits == 1 ? 0.5f : static_cast<float>(1 << (bits - 1)); }
constexpr int64_t group_count(const Format& f) { return ceil_div(f.blocks, f.group_blocks); }
constexpr int group_stride(bool zero_point) { return zero_point ? 2 * kPanel : kPanel; }

}  // namespace
}  // namespace anyshard
