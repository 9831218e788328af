#include "repack.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace loadstone {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints and panels are little-endian");

// One row's block, with each code and factor in a byte of its own.
struct Block {
  uint16_t scale, minimum;
  uint8_t factors[32];
  uint8_t codes[kSpanColumns];
};

constexpr uint64_t kEachByte = 0x0101010101010101;

template <class T>
T read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// out[i] = `Width` bits of from[i], starting at bit `shift`.
template <int Count, int Width>
void take_bits(uint8_t* __restrict out, const uint8_t* __restrict from, int shift) {
  for (int i = 0; i < Count; i += 8) {
    const uint64_t bits = read<uint64_t>(from + i) >> shift & kEachByte * ((1 << Width) - 1);
    std::memcpy(out + i, &bits, 8);
  }
}

// The same, placed above the `Above` bits that `out` already has.
template <int Count, int Width, int Above>
void add_bits(uint8_t* __restrict out, const uint8_t* __restrict from, int shift) {
  for (int i = 0; i < Count; i += 8) {
    const uint64_t high = read<uint64_t>(from + i) >> shift & kEachByte * ((1 << Width) - 1);
    const uint64_t bits = read<uint64_t>(out + i) | high << Above;
    std::memcpy(out + i, &bits, 8);
  }
}

// GGUF's blocks. Each function follows one `block_*` struct of ggml.

void decode_Q4_0(const uint8_t* stored, Block& block) {
  block.scale = read<uint16_t>(stored);
  for (int half = 0; half < 2; half++) take_bits<16, 4>(block.codes + 16 * half, stored + 2, 4 * half);
}

void decode_Q5_0(const uint8_t* stored, Block& block) {
  block.scale = read<uint16_t>(stored);
  for (int half = 0; half < 2; half++) take_bits<16, 4>(block.codes + 16 * half, stored + 6, 4 * half);
  for (int i = 0; i < 4; i++) {
    // Bit n of the byte goes to the top of byte n.
    const uint64_t spread = (stored[2 + i] * kEachByte & 0x8040201008040201) + kEachByte * 0x7f;
    add_bits<8, 1, 4>(block.codes + 8 * i, reinterpret_cast<const uint8_t*>(&spread), 7);
  }
}

void decode_Q8_0(const uint8_t* stored, Block& block) {
  block.scale = read<uint16_t>(stored);
  for (int i = 0; i < 32; i++) block.codes[i] = stored[2 + i] ^ 0x80;
}

void decode_two_bit_codes(const uint8_t* stored, Block& block) {
  for (int run = 0; run < 8; run++) take_bits<32, 2>(block.codes + 32 * run, stored + run / 4 * 32, run % 4 * 2);
}

void decode_Q2_K(const uint8_t* stored, Block& block) {
  for (int half = 0; half < 2; half++) take_bits<16, 4>(block.factors + 16 * half, stored, 4 * half);
  decode_two_bit_codes(stored + 16, block);
  block.scale = read<uint16_t>(stored + 80);
  block.minimum = read<uint16_t>(stored + 82);
}

void decode_Q3_K(const uint8_t* stored, Block& block) {
  decode_two_bit_codes(stored + 32, block);
  for (int run = 0; run < 8; run++) add_bits<32, 1, 2>(block.codes + 32 * run, stored, run);
  const uint8_t* factors = stored + 96;
  for (int i = 0; i < 16; i++)
    block.factors[i] = (factors[i % 8] >> i / 8 * 4 & 15) | (factors[8 + i % 4] >> i / 4 * 2 & 3) << 4;
  block.scale = read<uint16_t>(stored + 108);
}

void decode_k_nibbles(const uint8_t* stored, int codes_at, Block& block) {
  block.scale = read<uint16_t>(stored);
  block.minimum = read<uint16_t>(stored + 2);
  const uint32_t scales = read<uint32_t>(stored + 4), minimums = read<uint32_t>(stored + 8);
  const uint32_t nibbles = read<uint32_t>(stored + 12);
  const uint32_t factors[] = {scales & 0x3f3f3f3f, (nibbles & 0x0f0f0f0f) | (scales >> 2 & 0x30303030),
                              minimums & 0x3f3f3f3f, (nibbles >> 4 & 0x0f0f0f0f) | (minimums >> 2 & 0x30303030)};
  std::memcpy(block.factors, factors, sizeof factors);
  for (int run = 0; run < 8; run++)
    take_bits<32, 4>(block.codes + 32 * run, stored + codes_at + run / 2 * 32, run % 2 * 4);
}

void decode_Q4_K(const uint8_t* stored, Block& block) { decode_k_nibbles(stored, 16, block); }

void decode_Q5_K(const uint8_t* stored, Block& block) {
  decode_k_nibbles(stored, 48, block);
  for (int run = 0; run < 8; run++) add_bits<32, 1, 4>(block.codes + 32 * run, stored + 16, run);
}

void decode_Q6_K(const uint8_t* stored, Block& block) {
  for (int run = 0; run < 8; run++) {
    const int half = run / 4, quarter = run % 4;
    take_bits<32, 4>(block.codes + 32 * run, stored + 64 * half + quarter % 2 * 32, quarter / 2 * 4);
    add_bits<32, 2, 4>(block.codes + 32 * run, stored + 128 + 32 * half, 2 * quarter);
  }
  for (int i = 0; i < 16; i++) block.factors[i] = stored[192 + i] ^ 0x80;
  block.scale = read<uint16_t>(stored + 208);
}

// Writes one row's four bytes of each word of a plane, from bits `Skip` and up of the values.
template <int Words, int Width, int Skip>
void write_plane(const uint8_t* values, uint8_t* words) {
  uint32_t packed[Words] = {};
  for (int field = 0; field < 8 / Width; field++)
    for (int word = 0; word < Words; word++) {
      const uint32_t quad = read<uint32_t>(values + 4 * (field * Words + word));
      packed[word] |= (quad >> Skip & 0x01010101u * ((1u << Width) - 1)) << field * Width;
    }
  for (int word = 0; word < Words; word++) std::memcpy(words + word * kWordBytes, packed + word, 4);
}

template <Planes P>
void write_planes(const uint8_t* values, uint8_t* words) {
  write_plane<P.low_words(), P.low_bits(), 0>(values, words);
  if constexpr (P.high_bits() > 0)
    write_plane<P.high_words(), P.high_bits(), P.low_bits()>(values, words + P.low_words() * kWordBytes);
}

template <Format F, void (*decode)(const uint8_t*, Block&)>
__attribute__((flatten)) void repack_quantised(const uint8_t* stored, int rows, int columns, uint8_t* panel) {
  constexpr size_t kStoredBytes = F.block_bytes() / kPanelRows;
  const size_t blocks = columns / F.block_columns();
  for (size_t index = 0; index < blocks; index++, panel += F.block_bytes())
    for (int row = 0; row < rows; row++) {
      Block block;
      decode(stored + (row * blocks + index) * kStoredBytes, block);
      std::memcpy(panel + 2 * row, &block.scale, 2);
      if constexpr (F.has_minimum) std::memcpy(panel + kHalvesBytes + 2 * row, &block.minimum, 2);
      if constexpr (F.two_level()) write_planes<F.factors()>(block.factors, panel + F.factors_at() + 4 * row);
      for (int run = 0; run < F.block_columns() / kRunColumns; run++)
        write_planes<F.codes()>(block.codes + run * kRunColumns, panel + F.codes_at() + run * F.run_bytes() + 4 * row);
    }
}

template <class Stored>
void repack_floats(const uint8_t* stored, int rows, int columns, uint8_t* panel) {
  constexpr size_t kSize = sizeof(Stored);
  constexpr int kColumnsAtOnce = 128;  // What they become stays in the nearest cache.
  for (int start = 0; start < columns; start += kColumnsAtOnce)
    for (size_t row = 0; row < size_t(rows); row++)
      for (size_t column = start; column < size_t(std::min(columns, start + kColumnsAtOnce)); column++)
        std::memcpy(panel + (column * kPanelRows + row) * kSize, stored + (row * columns + column) * kSize, kSize);
}

#define FLOAT(name) {#name, 1, sizeof(name), repack_floats<name>},
#define QUANTISED(name) \
  {#name, k##name.block_columns(), k##name.block_bytes() / kPanelRows, repack_quantised<k##name, decode_##name>},
constexpr Encoding kEncodings[] = {LOADSTONE_ENCODINGS(FLOAT, QUANTISED)};

}  // namespace

std::span<const Encoding> encodings() { return kEncodings; }

}  // namespace loadstone
