// What each instruction set provides: a table of kernels, and the structs that describe their work.
#pragma once

#include "matmul/format.h"

namespace anyshard {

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

// weights = weights / column scales * H / 32, in place: the values whose codes a rotated weight stores.
struct Rotation {
  int64_t blocks;
  float* weights;  // [panel][32 * blocks][16]
  const uint16_t* column_scales;
};

// One group of columns, to be rounded with error feedback. Its format has the group's width as k.
struct Feedback {
  Format format;
  const float* weights;  // [panel][k][16]
  const float* targets;  // the same, plus the feedback from earlier groups
  const float* shares;   // [k][k]: how much of each column's error each later column takes on
  const float* costs;    // [k]: the weight of each column's squared error
  int trials;            // how many larger scales to try, and how many smaller
  float* rounded;        // [panel][k][16]
  float* scales;         // [panel][16], which are exact in fp16
};

// The attention kernel needs room for its scores up to a multiple of this.
constexpr int kScorePadding = 16;

// One query against the cached tokens of one KV head.
struct Attention {
  const float *query, *keys, *values;
  int64_t head_dim, tokens, key_stride, value_stride;
  float scaling;
  float softcap;           // 0 for none
  const uint8_t* allowed;  // a mask that hides the tokens where it is 0, or null
  const float* added;      // a mask that is added to the scores, or null
  float* scores;           // workspace
  float* out;
};

enum class ActivationFunction { kSilu, kGeluTanh };

// Each function does one independent piece of work. None checks its arguments, allocates or starts a thread.
struct Kernels {
  int tile_rows;
  int band_rows;
  int strip_channels;
  void (*quantize_tile)(const Matmul&, int64_t tile);
  void (*multiply)(const Matmul&, int64_t band, int64_t strip);
  void (*rotate_panel)(const Rotation&, int64_t panel);
  void (*fit_panel)(const Encoding&, int64_t panel);
  void (*encode_panel)(const Encoding&, int64_t panel);
  void (*feed_back_panel)(const Feedback&, int64_t panel);
  void (*attend)(const Attention&);
  // x = function(x) * factors. Null factors count as ones.
  void (*activate)(ActivationFunction, float* x, const float* factors, int64_t count);
  void (*multiply_wide)(const WideProduct&, int64_t channel);
};

}  // namespace anyshard
