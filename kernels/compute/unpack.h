// From a quantised panel's bit planes to vectors of codes and factors.
#pragma once

#include "compute/math.h"

namespace loadstone {
namespace {

constexpr int kStripBytes = 4 * kLanes;
constexpr int kRunQuads = kRunColumns / 4;

// Four values of each row of a strip, one to a byte. `words` is the strip's part of the first word.
template <Planes P>
INLINE Ints read_quad(const uint8_t* words, int quad) {
  const Bits low = load<Bits>(words + quad % P.low_words() * kWordBytes);
  if constexpr (P.bits == 8) return Ints(low);
  Bits values = (low >> (quad / P.low_words() * P.low_bits())) & (0x01010101u * ((1u << P.low_bits()) - 1));
  if constexpr (P.high_bits() > 0) {
    const Bits high = load<Bits>(words + (P.low_words() + quad % P.high_words()) * kWordBytes);
    const int move = P.low_bits() - quad / P.high_words() * P.high_bits();
    values |= (move >= 0 ? high << move : high >> -move) & (0x01010101u * ((1u << P.bits) - (1u << P.low_bits())));
  }
  return Ints(values);
}

INLINE Floats read_halves(const uint8_t* halves, int strip) {
  return widen(reinterpret_cast<const F16*>(halves) + strip * kLanes);
}

// A two-level block's scales, as the product wants them.
template <Format F>
struct BlockScales {
  // A 32-bit number for a wide dot product, else the same 16-bit number twice.
  Ints factors[F.groups()][kPanelStrips];
  // What the sums of two groups' inputs are multiplied by, as two 16-bit numbers.
  Ints offset_factors[F.groups() / 2][kPanelStrips];
  Floats scale[kPanelStrips];
  Floats offset[kPanelStrips];

  static_assert(F.has_minimum == (F.zero == 0), "a minimum and a zero point would need an offset each");

  INLINE void read(const uint8_t* block) {
    constexpr int kQuads = F.groups() / 4;
    UNROLL for (int strip = 0; strip < kPanelStrips; strip++) {
      scale[strip] = read_halves(block, strip);
      offset[strip] = F.has_minimum ? -read_halves(block + kHalvesBytes, strip) : scale[strip] * float(-F.zero);
      const uint8_t* words = block + F.factors_at() + strip * kStripBytes;
      UNROLL for (int quad = 0; quad < kQuads; quad++) {
        const Ints own = read_quad<F.factors()>(words, quad);
        const Ints offsets = F.has_minimum ? read_quad<F.factors()>(words, kQuads + quad) : own;
        UNROLL for (int i = 0; i < 4; i++)
          factors[4 * quad + i][strip] = kWideDot ? (own >> 8 * i & 0xff) - F.factor_zero : signed_pair(own, i, i);
        UNROLL for (int i = 0; i < 2; i++) offset_factors[2 * quad + i][strip] = signed_pair(offsets, 2 * i, 2 * i + 1);
      }
    }
  }

  static INLINE Ints signed_pair(Ints quads, int first, int second) {
    return Ints(Shorts(bytes_to_shorts(quads, first, second)) - int16_t(F.factor_zero));
  }
};

// Where a span's codes are: still packed in the panel, or one to a byte in scratch memory.
template <Planes P, int RunStride>
struct SpanCodes {
  const uint8_t* first_run;

  INLINE Ints quad(int run, int index, int strip) const {
    return read_quad<P>(first_run + run * RunStride + strip * kStripBytes, index);
  }
};

template <Format F>
using PackedCodes = SpanCodes<F.codes(), F.two_level() ? F.run_bytes() : F.block_bytes()>;
using UnpackedCodes = SpanCodes<Planes{8, kRunColumns}, kRunQuads * kWordBytes>;

template <Format F>
INLINE UnpackedCodes unpack_codes(PackedCodes<F> packed, int runs, Ints* scratch) {
  Ints* next = scratch;
  for (int run = 0; run < runs; run++)
    UNROLL for (int quad = 0; quad < kRunQuads; quad++)
      UNROLL for (int strip = 0; strip < kPanelStrips; strip++) *next++ = packed.quad(run, quad, strip);
  return {reinterpret_cast<const uint8_t*>(scratch)};
}

template <Format F>
void read_quantised_row(const uint8_t* block, int columns, int row, float* out) {
  const int strip = row / kLanes, lane = row % kLanes;
  for (const float* end = out + columns; out < end; block += F.block_bytes()) {
    const auto factor = [&](int index) {
      if constexpr (F.two_level()) {
        const Ints quads = read_quad<F.factors()>(block + F.factors_at() + strip * kStripBytes, index / 4);
        return float((quads[lane] >> index % 4 * 8 & 0xff) - F.factor_zero);
      }
      return 1.0f;
    };
    const float scale = read_halves(block, strip)[lane];
    const float minimum = F.has_minimum ? read_halves(block + kHalvesBytes, strip)[lane] : 0;
    const PackedCodes<F> codes{block + F.codes_at()};
    for (int group = 0; group < F.groups(); group++) {
      const float step = scale * factor(group), offset = F.has_minimum ? minimum * factor(F.groups() + group) : 0;
      for (int quad = group * F.group / 4; quad < (group + 1) * F.group / 4; quad++) {
        const int32_t four = codes.quad(quad / kRunQuads, quad % kRunQuads, strip)[lane];
        for (int i = 0; i < 4; i++) *out++ = step * float((four >> 8 * i & 0xff) - F.zero) - offset;
      }
    }
  }
}

}  // namespace
}  // namespace loadstone
