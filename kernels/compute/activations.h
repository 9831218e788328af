// What happens to a product's sums on their way out.
#pragma once

#include "compute/math.h"
#include "kernels.h"

namespace loadstone {
namespace {

void add_to_sums(float* sums, int tokens, const float* added, int rows, size_t stride) {
  for (int t = 0; t < tokens; t++, sums += kPanelRows, added += stride)
    for (int row = 0; row < rows; row += kLanes) store(sums + row, load<Floats>(sums + row) + load_some(added + row, rows - row));
}

// x times the normal distribution's share below x, by Abramowitz and Stegun's 7.1.26 (good to 1.5e-7).
INLINE Floats gelu(Floats x) {
  const Floats z = (x < 0.0f ? -x : x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  UNROLL for (float term : kTerms) series = multiply_add(series, t, splat(term));
  const Floats tail = 0.5f * series * t * exponential(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// (1 + tanh(y)) / 2 is the logistic function of 2y.
INLINE Floats gelu_by_tanh(Floats x) { return x / (1.0f + exponential(-1.59576912f * (x + 0.044715f * x * x * x))); }

INLINE Floats silu(Floats x) { return x / (1.0f + exponential(-x)); }

INLINE Floats clamped_swiglu(Floats gate, Floats x) {
  constexpr float kLimit = 7.0f, kSteepness = 1.702f;
  gate = gate > kLimit ? splat(kLimit) : gate;
  x = x > kLimit ? splat(kLimit) : x < -kLimit ? splat(-kLimit) : x;
  return gate / (1.0f + exponential(-kSteepness * gate)) * (x + 1.0f);
}

// Calls `apply` with the function of a gate and of what it gates.
template <class Apply>
INLINE void with_activation(Activation activation, Apply apply) {
  switch (activation) {
    case Activation::kNone: return apply([](Floats gate, Floats x) { return gate * x; });
    case Activation::kSilu: return apply([](Floats gate, Floats x) { return silu(gate) * x; });
    case Activation::kRelu: return apply([](Floats gate, Floats x) { return (gate < 0.0f ? Floats{} : gate) * x; });
    case Activation::kGelu: return apply([](Floats gate, Floats x) { return gelu(gate) * x; });
    case Activation::kGeluTanh: return apply([](Floats gate, Floats x) { return gelu_by_tanh(gate) * x; });
    case Activation::kSigmoid: return apply([](Floats gate, Floats x) { return x / (1.0f + exponential(-gate)); });
    case Activation::kClampedSwiglu: return apply([](Floats gate, Floats x) { return clamped_swiglu(gate, x); });
  }
}

void activate(Activation activation, float* sums, const float* gates, int tokens) {
  with_activation(activation, [&](auto function) {
    for (int i = 0; i < tokens * kPanelRows; i += kLanes) {
      const Floats values = load<Floats>(sums + i);
      store(sums + i, gates ? function(load<Floats>(gates + i), values) : function(values, splat(1.0f)));
    }
  });
}

void gate(Activation activation, const float* x, const float* gates, bool one_gate, int size, float* out) {
  with_activation(activation, [&](auto function) {
    for (int i = 0; i < size; i += kLanes) {
      const Floats some = one_gate ? splat(*gates) : load_some(gates + i, size - i);
      store_some(out + i, function(some, load_some(x + i, size - i)), size - i);
    }
  });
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
