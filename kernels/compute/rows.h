// Operations on one token's values.
#pragma once

#include "compute/math.h"

namespace loadstone {
namespace {

void rms_norm(const float* x, const float* weight, int size, float epsilon, float* out) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = load_some(x + i, size - i);
    squares = multiply_add(values, values, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of(squares) / float(size) + epsilon);
  for (int i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

// Writing `a * c - b * s` beside `a * s + b * c` would invite GCC to fuse them, in its vector loop only.
template <int Step>
INLINE void rotate_pairs(const float* __restrict x, int partner, const float* turns, int pairs, float* __restrict out) {
  for (int pair = 0; pair < pairs; pair += kLanes) {
    const int count = smaller(kLanes, pairs - pair);
    const Floats cosine = load_some(turns + pair, count), sine = load_some(turns + pairs + pair, count);
    Floats a{}, b{};
    if constexpr (Step == 1) {
      a = load_some(x + pair, count), b = load_some(x + partner + pair, count);
    } else {
      for (int i = 0; i < count; i++) a[i] = x[Step * (pair + i)], b[i] = x[Step * (pair + i) + partner];
    }
    const Floats first = a * cosine - b * sine, second = b * cosine + a * sine;
    if constexpr (Step == 1) {
      store_some(out + pair, first, count), store_some(out + partner + pair, second, count);
    } else {
      for (int i = 0; i < count; i++) out[Step * (pair + i)] = first[i], out[Step * (pair + i) + partner] = second[i];
    }
  }
}

void rotate(const float* x, int head_size, const float* turns, int pairs, bool adjacent, float* out) {
  if (adjacent) rotate_pairs<2>(x, 1, turns, pairs, out);
  else rotate_pairs<1>(x, pairs, turns, pairs, out);
  for (int i = 2 * pairs; i < head_size; i++) out[i] = x[i];
}

}  // namespace
}  // namespace loadstone
