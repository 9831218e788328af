// The arithmetic of the gated delta rule, for one key head and one page. recurrence.h has the formula.
#pragma once

#include "compute/activations.h"
#include "recurrence.h"

namespace loadstone {
namespace {

struct Factors {
  const float* data;
  size_t stride;
};

// Each sum takes its terms one by one, so no result depends on the tile that it is in.
template <int Rows, int Vectors>
INLINE void accumulate_tile(Factors left, const float* right, int depth, int width, float* out) {
  Floats sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = load<Floats>(out + r * width + v * kLanes);
  for (int d = 0; d < depth; d++, right += width)
    UNROLL for (int r = 0; r < Rows; r++) {
      const Floats factor = splat(left.data[r * left.stride + d]);
      UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = multiply_add(factor, load<Floats>(right + v * kLanes), sums[r][v]);
    }
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int v = 0; v < Vectors; v++) store(out + r * width + v * kLanes, sums[r][v]);
}

// out[rows][width] += left[rows][depth] * right[depth][width]
void accumulate(Factors left, int rows, const float* right, int depth, int width, float* out) {
  for_each_tile<(kFloatTileRows < 8 ? kFloatTileRows : 8)>(rows, [&](int first, auto count) {
    constexpr int kRows = count(), kVectors = kRows == 1 || (kRows == 2 && kLanes == 16) ? 8 : kRows == 2 ? 4 : 2;
    const Factors own{left.data + first * left.stride, left.stride};
    float* sums = out + size_t(first) * width;
    int at = 0;
    for (; at + kVectors * kLanes <= width; at += kVectors * kLanes)
      accumulate_tile<kRows, kVectors>(own, right + at, depth, width, sums + at);
    for (; at + 2 * kLanes <= width; at += 2 * kLanes) accumulate_tile<kRows, 2>(own, right + at, depth, width, sums + at);
    if (at < width) accumulate_tile<kRows, 1>(own, right + at, depth, width, sums + at);
  });
}

// What is left of the page's first state, and of each earlier token's addition.
class Remains {
 public:
  // As they stand before the token in `slot`.
  Remains(const float* logarithms, int slot) {
    for (int i = 0; i < kPageTokens; i += kLanes) store(decays_ + i, exponential(load<Floats>(logarithms + i)));
    for (int passed = 0; passed < slot; passed++) pass(passed);
  }

  void pass(int slot) {
    constexpr float kNothing = 1e-20f;  // Subnormal numbers are slow.
    for (int i = 0; i < slot; i += kLanes) {
      const Floats left = load<Floats>(of_tokens + i) * decays_[slot];
      store(of_tokens + i, left < kNothing ? Floats{} : left);
    }
    of_tokens[slot] = 1;
    of_state = of_state * decays_[slot] < kNothing ? 0 : of_state * decays_[slot];
  }

  void weigh(const float* values, float factor, float* out) const {
    for (int i = 0; i < kPageTokens; i += kLanes) store(out + i, load<Floats>(values + i) * load<Floats>(of_tokens + i) * factor);
  }

  float of_state = 1;
  alignas(64) float of_tokens[kPageTokens] = {};

 private:
  alignas(64) float decays_[kPageTokens];
};

void begin_page(const RecurrentShape& shape, const float* before, float* page, float* spare) {
  const int width = shape.value_size, oldest = 1 - shape.taps;
  const size_t history = sizeof(float) * (shape.taps - 1) * shape.channels();
  if (!before) {
    std::memset(page, 0, sizeof(float) * shape.state_at(shape.sharers));
    std::memset(page + shape.inputs_at(oldest), 0, history);
    return;
  }
  std::memcpy(page + shape.inputs_at(oldest), before + shape.inputs_at(kPageTokens + oldest), history);
  for (int sharer = 0; sharer < shape.sharers; sharer++) {
    const Remains remains(before + shape.decays_at(sharer), kPageTokens);
    const float* old = before + shape.state_at(sharer);
    float* state = page + shape.state_at(sharer);
    for (int i = 0; i < shape.key_size * width; i += kLanes) store(state + i, load<Floats>(old + i) * remains.of_state);
    for (int row = 0; row < shape.key_size; row++)
      remains.weigh(before + shape.keys_at() + row * kPageTokens, 1, spare + row * kPageTokens);
    accumulate({spare, kPageTokens}, shape.key_size, before + shape.deltas_at(sharer), kPageTokens, width, state);
  }
}

void convolve(const float* inputs, const float* filters, int taps, int channels, float* out) {
  for (int i = 0; i < channels; i += kLanes) {
    Floats sum{};
    for (int tap = 0, at = i; tap < taps; tap++, at += channels)
      sum = multiply_add(load_some(inputs + at, channels - i), load_some(filters + at, channels - i), sum);
    store_some(out + i, silu(sum), channels - i);
  }
}

void set_length(float* x, int size, float length) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) squares = multiply_add(load_some(x + i, size - i), load_some(x + i, size - i), squares);
  const float scale = length / __builtin_sqrtf(sum_of(squares) + 1e-6f);
  for (int i = 0; i < size; i += kLanes) store_some(x + i, load_some(x + i, size - i) * scale, size - i);
}

void recur(const RecurrentShape& shape, const RecurrentRun& run, float* spare) {
  const int size = shape.key_size, width = shape.value_size, rows = 2 * run.tokens;
  // `likenesses` and `readings` have two rows for each token, as `probes` has: its query's, then its key's.
  float *likenesses = spare, *readings = likenesses + rows * kPageTokens, *values = readings + rows * width;
  float *probes = values + run.tokens * shape.sharers * width, *keys = run.page + shape.keys_at();
  for (int token = 0; token < run.tokens; token++) {
    const int slot = run.first_slot + token;
    float *query = probes + 2 * token * size, *key = query + size, *convolved = spare + shape.spare_floats() - shape.channels();
    convolve(run.page + shape.inputs_at(slot + 1 - shape.taps), run.filters, shape.taps, shape.channels(), convolved);
    std::memcpy(query, convolved, sizeof(float) * 2 * size);
    std::memcpy(values + token * shape.sharers * width, convolved + 2 * size, sizeof(float) * shape.sharers * width);
    set_length(query, size, 1 / __builtin_sqrtf(float(size)));
    set_length(key, size, 1);
    for (int i = 0; i < size; i++) keys[i * kPageTokens + slot] = key[i];
  }
  std::memset(likenesses, 0, sizeof(float) * rows * kPageTokens);
  accumulate({probes, size_t(size)}, rows, keys, size, kPageTokens, likenesses);

  for (int sharer = 0; sharer < shape.sharers; sharer++) {
    std::memset(readings, 0, sizeof(float) * rows * width);
    accumulate({probes, size_t(size)}, rows, run.page + shape.state_at(sharer), size, width, readings);
    Remains remains(run.page + shape.decays_at(sharer), run.first_slot);
    float* deltas = run.page + shape.deltas_at(sharer);
    alignas(64) float weights[kPageTokens];
    for (int token = 0; token < run.tokens; token++) {
      const int slot = run.first_slot + token;
      const float strength = run.strengths[sharer * kPageTokens + slot];
      const float *value = values + (token * shape.sharers + sharer) * width, *read = readings + 2 * token * width;
      float *delta = deltas + slot * width, *out = run.out + token * run.out_stride + sharer * width;
      remains.pass(slot);
      for (int i = 0; i < width; i += kLanes) {
        store(delta + i, (load<Floats>(value + i) - load<Floats>(read + width + i) * remains.of_state) * strength);
        store(out + i, load<Floats>(read + i) * remains.of_state);
      }
      remains.weigh(likenesses + (2 * token + 1) * kPageTokens, -strength, weights);
      accumulate({weights, 0}, 1, deltas, slot, width, delta);
      remains.weigh(likenesses + 2 * token * kPageTokens, 1, weights);
      accumulate({weights, 0}, 1, deltas, slot + 1, width, out);
    }
  }
}

}  // namespace
}  // namespace loadstone
