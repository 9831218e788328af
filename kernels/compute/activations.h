// What happens to activations on their way into a product, and to its sums on their way out.
#pragma once

#include "compute/math.h"

namespace loadstone {
namespace {

// Rounds `Count` values to codes in [-127, 127]; returns their scale and fills in the sum of each `Summed` codes.
template <int Count, int Summed>
INLINE float quantise(const float* x, int8_t* codes, int* sums) {
  // Compared as integers, NaN is the largest of all: it reaches the scale and is never rounded away.
  Ints sizes{};
  UNROLL for (int i = 0; i < Count; i += kLanes) sizes = larger(sizes, load<Ints>(x + i) & 0x7fffffff);
  const float largest = __builtin_bit_cast(float, largest_of(sizes));
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  for (int start = 0; start < Count; start += Summed) {
    Ints sum{};
    UNROLL for (int i = start; i < start + Summed; i += kLanes) {
      const Ints rounded = nearest_integers(load<Floats>(x + i) * inverse);
      narrow(rounded, codes + i);
      sum += rounded;
    }
    *sums++ = sum_of(sum);
  }
  return largest / 127;
}

void prepare_floats(const float* x, int columns, int batch, uint8_t* inputs) {
  auto* input = reinterpret_cast<FloatInput*>(inputs);
  for (int column = 0; column < columns; column += kSpanColumns, input += batch)
    std::memcpy(input->values, x + column, sizeof(float) * smaller(kSpanColumns, columns - column));
}

void prepare_flat(const float* x, int columns, int batch, uint8_t* inputs) {
  for (int index = 0; index < columns / kRunColumns; index++, x += kRunColumns) {
    FlatInput& input = reinterpret_cast<FlatInput*>(inputs)[size_t(index / kSpanRuns) * batch];
    const int run = index % kSpanRuns;
    int sum;
    input.scales[run] = quantise<kRunColumns, kRunColumns>(x, input.codes + run * kRunColumns, &sum);
    input.sums[run] = input.scales[run] * float(sum);
  }
}

void prepare_two_level(const float* x, int columns, int batch, uint8_t* inputs) {
  auto* input = reinterpret_cast<TwoLevelInput*>(inputs);
  for (int column = 0; column < columns; column += kSpanColumns, input += batch) {
    int sums[16];
    input->scale = quantise<kSpanColumns, 16>(x + column, input->codes, sums);
    for (int i = 0; i < 16; i++) input->sums_of_16[i] = int16_t(sums[i]);
    for (int i = 0; i < 8; i++) input->sums_of_32[i] = int16_t(sums[2 * i] + sums[2 * i + 1]);
  }
}

void add_bias(float* sums, int tokens, const float* bias, int rows) {
  for (int row = 0; row < rows; row += kLanes) {
    const Floats values = load_some(bias + row, rows - row);
    for (int t = 0; t < tokens; t++) store(sums + t * kPanelRows + row, load<Floats>(sums + t * kPanelRows + row) + values);
  }
}

void gate_with_silu(float* sums, const float* gates, int tokens) {
  for (int i = 0; i < tokens * kPanelRows; i += kLanes) {
    const Floats gate = load<Floats>(gates + i);
    store(sums + i, gate / (1.0f + exponential(-gate)) * load<Floats>(sums + i));
  }
}

void store_sums(const float* sums, int tokens, int rows, const float* residual, float* out, size_t stride) {
  for (int t = 0; t < tokens; t++)
    for (int row = 0; row < rows; row += kLanes) {
      Floats values = load<Floats>(sums + t * kPanelRows + row);
      if (residual) values += load_some(residual + t * stride + row, rows - row);
      store_some(out + t * stride + row, values, rows - row);
    }
}

}  // namespace
}  // namespace loadstone
