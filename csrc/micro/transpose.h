// Transposes matrices of 4-byte items, and of bits.
#pragma once

#include "vectors.h"

namespace flexgrad {
namespace {

inline void transpose_4x4(uint8_t* to, int64_t to_stride, const uint8_t* from,
                          int64_t from_stride) {
  using Quad [[gnu::vector_size(16)]] = uint32_t;
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  Quad rows[4];
  UNROLL for (int i = 0; i < 4; ++i) rows[i] = load<Quad>(from + i * from_stride);
  const Quad even_low = low(rows[0], rows[2]), even_high = high(rows[0], rows[2]);
  const Quad odd_low = low(rows[1], rows[3]), odd_high = high(rows[1], rows[3]);
  store(to, low(even_low, odd_low));
  store(to + to_stride, high(even_low, odd_low));
  store(to + 2 * to_stride, low(even_high, odd_high));
  store(to + 3 * to_stride, high(even_high, odd_high));
}

// Writes four rows at a time, since more could all fall in one set of the cache.
void transpose(uint8_t* to, int64_t to_stride, const uint8_t* from, int64_t from_stride,
               int64_t rows, int64_t columns) {
  constexpr int64_t kBand = 128;
  const int64_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int64_t top = 0; top < whole_rows; top += kBand) {
    for (int64_t j = 0; j < whole_columns; j += 4) {
      for (int64_t i = top; i < lesser(top + kBand, whole_rows); i += 4) {
        transpose_4x4(to + j * to_stride + i * 4, to_stride, from + i * from_stride + j * 4,
                      from_stride);
      }
    }
  }
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t i = j < whole_columns ? whole_rows : 0; i < rows; ++i) {
      store(to + j * to_stride + i * 4, load<uint32_t>(from + i * from_stride + j * 4));
    }
  }
}

// In every square of 2 * Side bits, swaps the two corners that lie off the diagonal.
template <int Side>
inline void swap_corners(BitBlock& block, uint32_t mask) {
  UNROLL for (int pair = 0; pair < 16; ++pair) {
    const int row = pair / Side * 2 * Side + pair % Side;
    UNROLL for (int at = 0; at < BitBlock::kColumns / 8; at += kVectorBytes) {
      uint8_t *top = block.rows[row] + at, *bottom = block.rows[row + Side] + at;
      const Uints upper = load<Uints>(top), lower = load<Uints>(bottom);
      const Uints change = (upper >> Side ^ lower) & mask;
      store(top, upper ^ change << Side);
      store(bottom, lower ^ change);
    }
  }
}

void transpose_bits(BitBlock& block) {
  swap_corners<16>(block, 0x0000ffff);
  swap_corners<8>(block, 0x00ff00ff);
  swap_corners<4>(block, 0x0f0f0f0f);
  swap_corners<2>(block, 0x33333333);
  swap_corners<1>(block, 0x55555555);
  transpose(reinterpret_cast<uint8_t*>(block.columns), 32 * 4, block.rows[0], sizeof block.rows[0],
            32, BitBlock::kColumns / 32);
}

}  // namespace
}  // namespace flexgrad
