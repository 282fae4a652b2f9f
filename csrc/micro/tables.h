// Floats times bits by the method of four Russians: the sums for every pattern of a few bits are
// made once, and each column then costs one load and one add per pattern.
#pragma once

#include "vectors.h"

namespace flexgrad {
namespace {

constexpr int kLineVectors = kLanes / kWidth;

// One value for each of the kLanes rows: a cache line.
struct alignas(64) Line {
  Floats parts[kLineVectors];
};

// Clear bits are multiplied too, so that NaN and infinity reach every sum.
template <int Bits>
inline void sum_patterns(Floats* sums, const float* floats, float off) {
  const Floats first = load<Floats>(floats);
  sums[0] = first * off;
  sums[1] = first;
  UNROLL for (int bit = 1; bit < Bits; ++bit) {
    const Floats set = load<Floats>(floats + bit * kLanes), clear = set * off;
    UNROLL for (int i = 0; i < 1 << bit; ++i) {
      sums[i + (1 << bit)] = sums[i] + set;
      sums[i] += clear;
    }
  }
}

// Builds one table for each field of a selector, the lowest first.
template <int Bits, int... Rest>
inline void build_tables(Line* table, const float* floats, float off) {
  constexpr int kLow = 3, kHigh = Bits - kLow;
  for (int part = 0; part < kLineVectors; ++part) {
    Floats low[1 << kLow], high[1 << kHigh];
    sum_patterns<kLow>(low, floats + part * kWidth, off);
    sum_patterns<kHigh>(high, floats + kLow * kLanes + part * kWidth, off);
    for (int h = 0; h < 1 << kHigh; ++h) {
      UNROLL for (int l = 0; l < 1 << kLow; ++l) table[h << kLow | l].parts[part] = high[h] + low[l];
    }
  }
  if constexpr (sizeof...(Rest) > 0) {
    build_tables<Rest...>(table + (1 << Bits), floats + Bits * kLanes, off);
  }
}

// `offsets` is what remains of a selector, times the size of a line.
template <int Bits, int... Rest>
inline Line sum_entries(const Line* table, uint64_t offsets) {
  const uint64_t offset = offsets & low_bits(Bits) * sizeof(Line);
  const Line& entry = *reinterpret_cast<const Line*>(reinterpret_cast<const char*>(table) + offset);
  Line sum;
  if constexpr (sizeof...(Rest) > 0) sum = sum_entries<Rest...>(table + (1 << Bits), offsets >> Bits);
  UNROLL for (int i = 0; i < kLineVectors; ++i) {
    sum.parts[i] = sizeof...(Rest) > 0 ? sum.parts[i] + entry.parts[i] : entry.parts[i];
  }
  return sum;
}

template <bool Overwrite, int... Bits>
inline void add_columns(Line* sums, const Line* tables, const uint32_t* selectors, int64_t count) {
  _Pragma("GCC unroll 2") for (int64_t column = 0; column < count; ++column) {
    const Line sum = sum_entries<Bits...>(tables, uint64_t{selectors[column]} * sizeof(Line));
    UNROLL for (int i = 0; i < kLineVectors; ++i) {
      Floats& total = sums[column].parts[i];
      total = Overwrite ? sum.parts[i] : sum.parts[i] + total;
    }
  }
}

template <int... Bits>
void table_pass(const FloatPass& pass) {
  static_assert((Bits + ...) == kPassBits);
  Line tables[((1 << Bits) + ...)];
  build_tables<Bits...>(tables, pass.floats, pass.off);
  Line* sums = reinterpret_cast<Line*>(pass.sums);
  if (pass.overwrite) {
    add_columns<true, Bits...>(sums, tables, pass.selectors, pass.columns);
  } else {
    add_columns<false, Bits...>(sums, tables, pass.selectors, pass.columns);
  }
}

inline void transpose_4x4(uint8_t* to, int64_t to_stride, const uint8_t* from, int64_t from_stride) {
  using Quad [[gnu::vector_size(16)]] = float;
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
      store(to + j * to_stride + i * 4, load<float>(from + i * from_stride + j * 4));
    }
  }
}

}  // namespace
}  // namespace flexgrad
