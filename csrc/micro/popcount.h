// Counts bits along rows as they lie in memory.
#pragma once

#include "vectors.h"

namespace flexgrad {
namespace {

// Counts the set bits of `a`, or of `a ^ b` if `Differing`.
template <bool Differing>
inline int64_t count_bits(const uint8_t* a, const uint8_t* b, int64_t length) {
  constexpr int kVectorBits = kVectorBytes * 8;
  int64_t total = 0, at = 0;
  if (length >= kVectorBits) {
    Longs counts{};
    for (; at + kVectorBits <= length; at += kVectorBits) {
      counts +=
          popcounts(load<Bytes>(a + at / 8) ^ (Differing ? load<Bytes>(b + at / 8) : Bytes{}));
    }
    UNROLL for (int i = 0; i < kVectorBytes / 8; ++i) total += counts[i];
  }
  for (; at + 64 <= length; at += 64) {
    const uint64_t other = Differing ? load<uint64_t>(b + at / 8) : 0;
    total += __builtin_popcountll(load<uint64_t>(a + at / 8) ^ other);
  }
  for (; at < length; at += 32) {
    const int64_t bits = lesser(32, length - at);
    total +=
        __builtin_popcountll(load_bits(a, at, bits) ^ (Differing ? load_bits(b, at, bits) : 0));
  }
  return total;
}

int64_t popcount(const uint8_t* bits, int64_t count) {
  return count_bits<false>(bits, nullptr, count);
}

void distances(int32_t* out, const uint8_t* row, BitMatrix others, int64_t length) {
  for (int64_t i = 0; i < others.rows; ++i) {
    out[i] = count_bits<true>(row, others.data + i * others.stride, length);
  }
}

void write_products(int32_t* __restrict out, const uint16_t* counts, int64_t columns,
                    int32_t row_term, const int32_t* column_terms, CountToProduct rule) {
  const auto product = [&](int64_t i) {
    return (row_term + column_terms[i] - rule.factor * counts[i]) >> rule.shift;
  };
  if (rule.as_float) {
    for (int64_t i = 0; i < columns; ++i) store<float>(out + i, product(i));
  } else {
    for (int64_t i = 0; i < columns; ++i) out[i] = product(i);
  }
}

}  // namespace
}  // namespace flexgrad
