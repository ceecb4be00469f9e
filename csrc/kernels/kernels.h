// What each instruction set provides: a table of kernels, and the structs that describe their work.
#pragma once

#include <span>

#include "attention/format.h"
#include "matmul/format.h"

namespace anyshard {

// How an instruction set divides a product.
struct Tiling {
  int64_t tile_rows, band_rows, tasks_per_band;
  bool is_winograd = false;
};

// out[m][n] = x[m][k] * weight^T + bias
struct Matmul {
  PackedWeight weight;
  const float* bias;  // may be null
  bool is_bfloat16;   // the type of x and out, which is otherwise float
  const void* x;
  int64_t m;
  void* out;
  int64_t out_stride;
  ActivationBlock* activations = nullptr;  // m * blocks of workspace, laid out [row tile][block][row]
  const int64_t* x_rows = nullptr;         // which row of x each of the m is, if they are not the first m
  Tiling tiling = {};
};

// out[m][n] = x[m][k] * weight[n][k]^T, for a few rows
struct WideProduct {
  const float* x;
  const uint16_t* weight;
  bool is_bfloat16;  // the type of the weight, which is otherwise fp16
  int64_t m, n, k;
  float* out;
};

// Float weights to be quantized. Their format has no lead.
struct Encoding {
  Format format;
  const float* weights;  // [panel][k][16]
  float* scales;         // [panel][group][1 or 2][16]
  uint32_t* codes;
};

// Codes of up to 8 bits that some other method chose.
struct Packing {
  Format format;
  const uint32_t* quads;  // [n][block][8], with a byte for each code
  uint32_t* codes;
};

// weights = weights / column scales * H / its size, in place: the values whose codes a rotated weight stores.
struct Rotation {
  Format format;
  float* weights;  // [panel][32 * blocks][16]
  const uint16_t* column_scales;
};

// Some blocks of a weight's stored values, to be written as floats. They do not cut a wide group.
struct Decoding {
  PackedWeight weight;
  int64_t first_block, blocks;
  float* out;  // [column][channel], with the channels of whole panels
  int64_t out_stride;
};

// One group of columns, to be rounded with error feedback. Its format has the group's width as k. A trellis has its
// columns in the order of its sequence.
struct Feedback {
  Format format;
  const float* weights;  // [panel][k][16]
  const float* targets;  // the same, plus the feedback from earlier groups
  const float* shares;   // [k][k]: how much of each column's error each later column takes on
  const float* costs;    // [k]: the weight of each column's squared error
  int trials;            // how many larger scales to try, and how many smaller
  float* rounded;        // [panel][k][16]
  uint32_t* codes;       // the same, each in a word of its own
  float* scales;         // [panel][16], which are exact in fp16
};

// Attention takes this many tiles of the cache at a time, for up to this many queries.
constexpr int kSpanTiles = 4;
constexpr int kMaxQueries = 24;

struct Query {
  float scale;         // turns a dot product with its codes into a score, which is an exponent of 2
  int64_t begin, end;  // the slots of the sequence that it sees
};

// The sum of 2^(score - largest) over some tokens.
struct WeightTotal {
  float largest = -__builtin_inff();
  float total = 0;
};

// Attention to some of the tokens. `sums` are of their values' codes times their scales and weights.
struct PartialAttention {
  WeightTotal* weights;
  float* sums;
};

// The keys and values of one KV head of one sequence.
struct CachedHead {
  const char* const* pages;  // one for each 64 slots
  int64_t page_count;
  int64_t tile_offset;  // of the head's tile in each page
};

// Queries that read the same KV head of the same sequence.
struct Attention {
  TileFormat format;
  CachedHead head;
  CachedHead next_head;      // whose first span this thread is likely to take after this head's last
  const uint64_t* unmasked;  // a bit for each slot, or null if none is masked
  float softcap;             // 0 for none
  int64_t count;
  const Query* queries;
  const int16_t* query_codes;  // [query][width]
  PartialAttention result;     // an array of each, into which the kernel merges its span
};

// The last is gpt-oss's: it clamps both inputs to `limit`, and adds 1 to the factor.
enum class ActivationFunction { kSilu, kGeluTanh, kClampedSwiglu };

struct Activation {
  ActivationFunction function;
  float slope = 1;  // of the sigmoid, but for GELU
  float limit = 0;
};

// RMS norm, or layer norm if it subtracts the mean.
struct Norm {
  std::span<const float> weight;
  const float* bias;  // as long as the weight, or null
  float epsilon;
  float weight_offset;  // is added to the weight
  bool subtracts_mean;
};

// Each function does one independent piece of work. None checks its arguments, allocates or starts a thread.
struct Kernels {
  Tiling (*tiling_of)(const Matmul&);
  void (*quantize_tile)(const Matmul&, int64_t tile);
  void (*multiply)(const Matmul&, int64_t band, int64_t task);
  void (*rotate_panel)(const Rotation&, int64_t panel);
  // A trellis gets its codes with its scales, and so has no second step.
  void (*fit_panel)(const Encoding&, int64_t panel);
  void (*encode_panel)(const Encoding&, int64_t panel);
  void (*pack_panel)(const Packing&, int64_t panel);
  void (*decode_panel)(const Decoding&, int64_t panel);
  // The k floats that one channel stands for. The weight has no lead, and is not permuted.
  void (*dequantize_channel)(const PackedWeight&, int64_t channel, float* out);
  void (*feed_back_panel)(const Feedback&, int64_t panel);
  // Rotates the two halves of the head's first `2 * half` features.
  void (*apply_rope)(const float* cosines, const float* sines, int64_t half, float* head);
  // Scales a query to the length kCodeLength, and rounds it to `width` codes. Returns what one code stands for.
  float (*round_query)(const float* query, int64_t head_dim, int64_t width, int16_t* codes);
  // Tokens share words, so only one thread at a time may write to a tile.
  void (*write_slot)(const Slot&, const float* key, const float* value);
  void (*attend)(const Attention&, int64_t span);
  void (*merge)(const PartialAttention& into, const PartialAttention& next, int64_t width);
  // out = activation(x) * factors. Null factors count as ones.
  void (*activate)(const Activation&, const float* x, const float* factors, float* out, int64_t count);
  // `out` may be `x`.
  void (*normalize)(const Norm&, const float* x, float* out);
  // sums += scale * x
  void (*add_scaled)(const float* x, float scale, float* sums, int64_t count);
  // x = cap * tanh(x / cap)
  void (*soft_cap)(float* x, int64_t count, float cap);
  // out = e^((x - shift) * factor)
  void (*exponentiate)(const float* x, float shift, float factor, float* out, int64_t count);
  // The first index of the largest value, or -1 if that is infinite or any is NaN.
  int64_t (*find_largest)(const float* x, int64_t count);
  void (*multiply_wide)(const WideProduct&, int64_t channel);
};

}  // namespace anyshard
