// Products of quantised panels with 8-bit activations.
//
// Sums within a block are exact integers, and blocks are added in order, so neither the number of
// tokens nor whether the codes were unpacked first can change a result.
#pragma once

#include "compute/unpack.h"

namespace loadstone {
namespace {

// Asks for the weights that come next, a little with each run, so that memory and arithmetic overlap.
struct Prefetcher {
  const uint8_t* next;
  int bytes_per_run;

  INLINE void advance() {
    for (int at = 0; at < bytes_per_run; at += 64) prefetch(next + at);
    next += bytes_per_run;
  }
};

template <int Strips, int Tokens, class Vector, class Body>
INLINE void for_each_sum(Vector (&sums)[Strips][Tokens], Body body) {
  UNROLL for (int t = 0; t < Tokens; t++)
    UNROLL for (int s = 0; s < Strips; s++) body(sums[s][t], s, t);
}

// Without a wide dot product, full bytes overflow 16 bits unless they are multiplied as signed ones.
template <Format F>
constexpr bool kSignedCodes = F.bits == 8 && !kWideDot;

// How many quads' products fit in the sum that `dot_bytes` keeps.
template <Format F>
constexpr int quads_per_sum() {
  int quads = F.group / 4;
  while (!kWideDot && quads > 1 && quads * 2 * 127 * ((1 << F.bits) - 1) > 32767) quads /= 2;
  return quads;
}

// totals += factor(strip) * (codes . inputs), over one group.
template <Format F, int Strips, int Tokens, class Codes, class Input, class Factor>
INLINE void add_group(Ints (&totals)[Strips][Tokens], Codes codes, int run, int first_quad, int first_strip,
                      const Input* inputs, Factor factor) {
  constexpr int kQuads = quads_per_sum<F>();
  UNROLL for (int start = first_quad; start < first_quad + F.group / 4; start += kQuads) {
    Ints sums[Strips][Tokens] = {};
    UNROLL for (int quad = start; quad < start + kQuads; quad++) {
      Ints weights[Strips];
      UNROLL for (int s = 0; s < Strips; s++) weights[s] = codes.quad(run, quad, first_strip + s);
      for_each_sum(sums, [&](Ints& sum, int s, int t) __attribute__((always_inline)) {
        const Ints x = splat(load<int32_t>(inputs[t].codes + run * kRunColumns + 4 * quad));
        if constexpr (kSignedCodes<F>) sum = dot_signed_bytes(weights[s] ^ int32_t(0x80808080), x);
        else sum = dot_bytes(sum, weights[s], x);
        pin(sum);
        if (quad + 1 == start + kQuads) {
          totals[s][t] = kWideDot ? totals[s][t] + sum * factor(s) : dot_shorts(totals[s][t], sum, factor(s));
          pin(totals[s][t]);
        }
      });
    }
  }
}

template <Format F, int Strips, int Tokens, class Codes>
INLINE void multiply_two_level_tile(const BlockScales<F>& scales, Codes codes, int first_strip,
                                    const TwoLevelInput* inputs, float* out, Prefetcher& prefetcher) {
  constexpr int kRunGroups = kRunColumns / F.group, kGroupPairs = F.groups() / 2;
  Ints totals[Strips][Tokens] = {};
  _Pragma("GCC unroll 1") for (int run = 0; run < kSpanRuns; run++) {
    prefetcher.advance();
    UNROLL for (int group = 0; group < kRunGroups; group++) {
      const Ints* factors = scales.factors[run * kRunGroups + group] + first_strip;
      add_group<F>(totals, codes, run, group * F.group / 4, first_strip, inputs, [&](int s) { return factors[s]; });
    }
  }
  for_each_sum(totals, [&](Ints& total, int s, int t) __attribute__((always_inline)) {
    const int strip = first_strip + s;
    const int16_t* input_sums = F.group == 16 ? inputs[t].sums_of_16 : inputs[t].sums_of_32;
    Ints offsets{};
    UNROLL for (int pair = 0; pair < kGroupPairs; pair++)
      offsets = dot_shorts(offsets, scales.offset_factors[pair][strip], splat(load<int32_t>(input_sums + 2 * pair)));
    const Floats product = multiply_add(to_floats(total), scales.scale[strip], to_floats(offsets) * scales.offset[strip]);
    float* sum = out + t * kPanelRows + strip * kLanes;
    store(sum, multiply_add(product, splat(inputs[t].scale), load<Floats>(sum)));
  });
}

template <Format F, int Strips, int Tokens, class Codes>
INLINE void multiply_flat_tile(const uint8_t* blocks, int runs, Codes codes, int first_strip, const FlatInput* inputs,
                               float* out, Prefetcher& prefetcher) {
  Floats sums[Strips][Tokens];
  out += first_strip * kLanes;
  for_each_sum(sums, [&](Floats& sum, int s, int t) { sum = load<Floats>(out + t * kPanelRows + s * kLanes); });
  _Pragma("GCC unroll 1") for (int run = 0; run < runs; run++) {
    prefetcher.advance();
    Ints totals[Strips][Tokens] = {};
    add_group<F>(totals, codes, run, 0, first_strip, inputs, [](int) { return splat(kWideDot ? 1 : 0x10001); });
    Floats scales[Strips];
    UNROLL for (int s = 0; s < Strips; s++) scales[s] = read_halves(blocks + run * F.block_bytes(), first_strip + s);
    for_each_sum(sums, [&](Floats& sum, int s, int t) __attribute__((always_inline)) {
      const Floats total = to_floats(totals[s][t]), input_scale = splat(inputs[t].scales[run]);
      const Floats product = kSignedCodes<F> ? total * input_scale
                                             : multiply_add(total, input_scale, splat(inputs[t].sums[run]) * float(-F.zero));
      sum = multiply_add(product, scales[s], sum);
    });
  }
  for_each_sum(sums, [&](Floats& sum, int s, int t) { store(out + t * kPanelRows + s * kLanes, sum); });
}

template <Format F>
using InputOf = std::conditional_t<F.two_level(), TwoLevelInput, FlatInput>;

// One span of a panel, ready to be multiplied with any number of token tiles.
template <Format F>
struct Span {
  static constexpr int kBytes = F.block_bytes() * (kSpanColumns / F.block_columns());

  const uint8_t* blocks;
  int runs;
  [[no_unique_address]] std::conditional_t<F.two_level(), BlockScales<F>, std::false_type> scales;

  INLINE Span(const uint8_t* start, int columns_left)
      : blocks(start), runs(F.two_level() ? kSpanRuns : smaller(kSpanRuns, columns_left / kRunColumns)) {
    if constexpr (F.two_level()) scales.read(blocks);
  }

  INLINE PackedCodes<F> packed() const { return {blocks + F.codes_at()}; }

  template <int Tokens, class Codes>
  INLINE void multiply(Codes codes, const InputOf<F>* inputs, float* out, Prefetcher& prefetcher) const {
    for (int strip = 0; strip < kPanelStrips; strip += 2) {
      if constexpr (F.two_level()) multiply_two_level_tile<F, 2, Tokens>(scales, codes, strip, inputs, out, prefetcher);
      else multiply_flat_tile<F, 2, Tokens>(blocks, runs, codes, strip, inputs, out, prefetcher);
    }
  }

  static INLINE Prefetcher prefetcher(const uint8_t* start, int tiles) {
    constexpr int kAhead = 4096;
    return {start + (tiles == 1 ? kAhead : kBytes + kAhead), divide_up(kBytes, kSpanRuns * tiles * kPanelStrips / 2)};
  }
};

// Few tokens: unpack the codes in registers, as they arrive from memory.
template <Format F, int Tokens>
__attribute__((noinline)) void multiply_few(const uint8_t* panel, int columns, const InputOf<F>* inputs, int batch,
                                            float* sums) {
  for (; columns > 0; columns -= kSpanColumns, panel += Span<F>::kBytes, inputs += batch) {
    const Span<F> span(panel, columns);
    Prefetcher prefetcher = span.prefetcher(panel, 1);
    span.template multiply<Tokens>(span.packed(), inputs, sums, prefetcher);
  }
}

template <Format F, int Tokens, class Codes>
__attribute__((noinline)) void multiply_tile(const Span<F>& span, Codes codes, const InputOf<F>* inputs, float* sums,
                                             Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  span.template multiply<Tokens>(codes, inputs, sums, prefetcher);
  shared = prefetcher;
}

// Many tokens: unpack each span once, and use it for all of them while it is in the nearest cache.
template <Format F>
void multiply_many(const uint8_t* panel, int columns, const InputOf<F>* inputs, int batch, int tokens, float* sums) {
  Ints scratch[kSpanRuns * kRunQuads * kPanelStrips];
  for (; columns > 0; columns -= kSpanColumns, panel += Span<F>::kBytes, inputs += batch) {
    const Span<F> span(panel, columns);
    Prefetcher prefetcher = span.prefetcher(panel, divide_up(tokens, kCodeTileTokens));
    const auto codes = [&] {
      if constexpr (F.bits == 8) return span.packed();
      else return unpack_codes<F>(span.packed(), span.runs, scratch);
    }();
    for_each_tile<kCodeTileTokens>(tokens, [&](int first, auto count) {
      // More than one tile's worth of tokens never leaves a tile less than half full.
      if constexpr (2 * count() >= kCodeTileTokens)
        multiply_tile<F, count()>(span, codes, inputs + first, sums + first * kPanelRows, prefetcher);
    });
  }
}

template <Format F>
void multiply_quantised_panel(const uint8_t* panel, int columns, const uint8_t* input_bytes, int batch, int tokens,
                              float* sums) {
  const auto* inputs = reinterpret_cast<const InputOf<F>*>(input_bytes);
  std::memset(sums, 0, sizeof(float) * kPanelRows * tokens);
  if (tokens > kCodeTileTokens) return multiply_many<F>(panel, columns, inputs, batch, tokens, sums);
  with_constant<kCodeTileTokens>(tokens, [&](auto count) { multiply_few<F, count()>(panel, columns, inputs, batch, sums); });
}

}  // namespace
}  // namespace loadstone
