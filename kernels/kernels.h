// The arithmetic, as a table that each instruction set fills in. Nothing here knows about threads.
#pragma once

#include "matrix.h"
#include "recurrence.h"

namespace loadstone {

enum class Activation { kNone, kSilu, kRelu, kGelu, kGeluTanh, kSigmoid, kClampedSwiglu };

struct AttentionKernels;

struct Kernels {
  ProductKernels products;
  // Adds `rows` values to each token's sums. With a stride of 0, all tokens get the same.
  void (*add_to_sums)(float* sums, int tokens, const float* added, int rows, size_t stride);
  // sums = activation(gates) * sums, or activation(sums) if `gates` is null.
  void (*activate)(Activation activation, float* sums, const float* gates, int tokens);
  // Copies `rows` sums of each token to `out`, adding `residual` unless it is null.
  void (*store_sums)(const float* sums, int tokens, int rows, const float* residual, float* out, size_t stride);

  // `bias` may be null.
  void (*normalise)(const float* x, const float* weight, const float* bias, int size, bool centred, float epsilon,
                    float* out);
  // out = x * scale + added, which may be null.
  void (*scale_and_add)(const float* x, float scale, const float* added, int size, float* out);
  void (*soft_cap)(const float* x, float cap, int size, float* out);
  // out = activation(gates) * x. With `one_gate`, the first serves all.
  void (*gate)(Activation activation, const float* x, const float* gates, bool one_gate, int size, float* out);
  // `turns` is a cosine for each pair, then a sine for each.
  void (*rotate)(const float* x, int head_size, const float* turns, int pairs, bool adjacent, float* out);

  const AttentionKernels& attention;
  RecurrentKernels recurrent;
};

}  // namespace loadstone
