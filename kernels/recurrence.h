// The gated delta rule: how its state lies in the cache, and its arithmetic as a table.
//
// A page holds the state S at its start and what each of its tokens adds, so that after token t the state is
//
//   decay(0..t) * S + the sum, over j <= t, of decay(j + 1..t) * key[j] * delta[j]^T
//
// That is folded into a new S only where the next page begins. So a token never overwrites what an earlier one left,
// and sums have one order however a sequence is cut into pieces. One key head's share of a page, in floats:
//
//   states[sharers][key size][value size], deltas[sharers][32][value size], logarithms of decays[sharers][32],
//   keys[key size][32], inputs of the convolution[taps - 1 + 32][channels], padding to a multiple of 16
#pragma once

#include "pages.h"

namespace loadstone {

struct RecurrentShape {
  int key_size, sharers, value_size, taps;  // The value size is a multiple of 16.

  // A query, a key, and each sharer's value.
  constexpr int channels() const { return 2 * key_size + sharers * value_size; }
  constexpr size_t state_at(int sharer) const { return size_t(sharer) * key_size * value_size; }
  constexpr size_t deltas_at(int sharer) const { return state_at(sharers) + size_t(sharer) * kPageTokens * value_size; }
  constexpr size_t decays_at(int sharer) const { return deltas_at(sharers) + sharer * kPageTokens; }
  constexpr size_t keys_at() const { return decays_at(sharers); }
  // Slots from 1 - taps on are the last tokens of the page before.
  constexpr size_t inputs_at(int slot) const { return keys_at() + key_size * kPageTokens + size_t(taps - 1 + slot) * channels(); }
  constexpr size_t head_floats() const { return (inputs_at(kPageTokens) + 15) / 16 * 16; }
  constexpr size_t spare_floats() const {
    return (kPageTokens + 1) * size_t(divide_up(channels(), 16) * 16 + 2 * kPageTokens + 2 * value_size);
  }
};

// Consecutive tokens of one page, whose inputs and decays are already in it.
struct RecurrentRun {
  float* page;
  int first_slot, tokens;
  const float* filters;    // [taps][channels]
  const float* strengths;  // [sharers][32 slots]
  float* out;              // The first token's reading of the first sharer.
  size_t out_stride;
};

struct RecurrentKernels {
  // `before` is null at the start of a sequence.
  void (*begin_page)(const RecurrentShape& shape, const float* before, float* page, float* spare);
  void (*recur)(const RecurrentShape& shape, const RecurrentRun& run, float* spare);
};

}  // namespace loadstone
