// Counts differing bits with an instruction that counts each word of a vector. It needs:
//
//   Uints popcounts(Uints)           the set bits in each word
//   Uints ternary<Table>(a, b, c)    bit 4a + 2b + c of the table, at each place
//
// Words go in pairs through a full adder whose sum bit is kept, so that only the carry is counted:
// five instructions for two words, not six. For that, both operands are packed with the second
// word of each pair XORed with the first.
#pragma once

#include "squares.h"

namespace flexgrad {
namespace {

constexpr int kWordVectors = kWordColumns / kWidth, kWordRows = 4;

// Where two terms differ they carry the sum bit, which flips. Where they agree they carry their
// own.
constexpr int kA = 0xf0, kB = 0xcc, kC = 0xaa;
constexpr int kParity = kA ^ kB ^ kC, kCarry = (kB & ~kC) | (kA & ~(kB ^ kC));

void pack_word_rows(uint32_t* to, BitMatrix rows, int64_t bits) {
  const int64_t whole = bits / 64, rest = bits % 64;
  const auto paired = [](uint64_t words) { return words ^ words << 32; };
  for (int64_t i = 0; i < rows.rows; ++i, to += 2 * ceil_div(bits, 64)) {
    const uint8_t* from = rows.data + i * rows.stride;
    for (int64_t k = 0; k < whole; ++k) store(to + 2 * k, paired(load<uint64_t>(from + 8 * k)));
    if (rest) {
      uint8_t last[8];
      copy_padded<8>(last, from + 8 * whole, rest);
      store(to + 2 * whole, paired(load<uint64_t>(last)));
    }
  }
}

void pack_word_panel(uint32_t* panel, BitMatrix columns, int64_t bits) {
  const int64_t whole = bits / 32, rest = bits % 32, words = 2 * ceil_div(bits, 64);
  const int64_t known = columns.rows == kWordColumns ? whole : 0;
  std::memset(panel + known * kWordColumns, 0, (words - known) * kWordColumns * 4);
  transpose_by_squares(reinterpret_cast<uint8_t*>(panel), kWordColumns * 4, columns.data,
                       columns.stride, columns.rows, whole);
  for (int64_t i = 0; rest && i < columns.rows; ++i) {
    panel[whole * kWordColumns + i] =
        load_bits(columns.data + i * columns.stride, whole * 32, rest);
  }
  for (int64_t k = 0; k < words; k += 2, panel += 2 * kWordColumns) {
    for (int i = 0; i < kWordColumns; ++i) panel[kWordColumns + i] ^= panel[i];
  }
}

template <int Rows, int Vectors>
[[gnu::always_inline]] inline void multiply_rows(const WordProduct& p, int64_t top) {
  const uint32_t *rows = p.rows + top * p.words, *panel = p.panel;
  int32_t* out = p.out + top * p.out_stride;
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v)
      __builtin_prefetch(out + r * p.out_stride + v * kWidth);
  }
  UNROLL for (int i = 0; i < 2 * Rows; ++i) {
    if (p.to_cache) __builtin_prefetch(p.to_cache[2 * top + i], 1, 2);
  }
  Uints ones[Rows][Vectors] = {}, twos[Rows][Vectors] = {};
  for (int64_t k = 0; k < p.words; k += 2, panel += 2 * kWordColumns) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Uints first = splat<Uints>(rows[r * p.words + k]);
      const Uints both = splat<Uints>(rows[r * p.words + k + 1]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Uints before = ones[r][v], term = first ^ load<Uints>(panel + v * kWidth);
        ones[r][v] = ternary<kParity>(before, both, load<Uints>(panel + kWordColumns + v * kWidth));
        twos[r][v] += popcounts(ternary<kCarry>(term, before, ones[r][v]));
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Uints differing = 2 * twos[r][v] + popcounts(ones[r][v]);
      Ints products = p.row_terms[top + r] + load<Ints>(p.column_terms + v * kWidth);
      products = (products - Ints(differing << (p.rule.factor - 1))) >> p.rule.shift;
      if (p.rule.as_float) products = Ints(__builtin_convertvector(products, Floats));
      store_first(out + r * p.out_stride + v * kWidth, products, p.columns - v * kWidth);
    }
  }
}

template <int Vectors>
void multiply_panel(const WordProduct& shared) {
  const WordProduct product = shared;  // No store can change a copy.
  int64_t top = 0;
  for (; top + kWordRows <= product.count; top += kWordRows) {
    multiply_rows<kWordRows, Vectors>(product, top);
  }
  for (; top < product.count; ++top) multiply_rows<1, Vectors>(product, top);
}

void multiply_words(const WordProduct& product) {
  (product.columns > kWidth ? multiply_panel<kWordVectors> : multiply_panel<1>)(product);
}

constexpr Microkernels with_words(Microkernels micro) {
  micro.pack_word_rows = pack_word_rows;
  micro.pack_word_panel = pack_word_panel;
  micro.multiply_words = multiply_words;
  return micro;
}

}  // namespace
}  // namespace flexgrad
