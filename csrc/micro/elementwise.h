// Conversions between values and bits, a 32-bit word at a time.
#pragma once

#include "vectors.h"

namespace flexgrad {
namespace {

// Items of 1, 2 or 4 bytes, sign-extended to 32 bits or cut back from them.
template <int Size>
inline Ints load_items(const uint8_t* from) {
  if constexpr (Size == 1) return widen_bytes(from);
  if constexpr (Size == 2) return widen_shorts(from);
  return load<Ints>(from);
}

template <int Size>
inline void store_items(uint8_t* to, Ints values) {
  if constexpr (Size == 1) store_as_bytes(to, values);
  if constexpr (Size == 2) store_as_shorts(to, values);
  if constexpr (Size == 4) store(to, values);
}

// The last items of a row, padded with zeros to a word's worth.
template <int Size>
struct Tail {
  Tail(const uint8_t* from, int64_t count) { std::memcpy(items, from, count * Size); }
  uint8_t items[32 * Size] = {};
};

// Lane i gets `on` if bit `first + i` of the word is set.
inline Ints select(uint32_t word, int first, Ints off, Ints on) {
  const Uints places = splat<Uints>(1u) << (lane_numbers() + first);
  return (word & places) == places ? on : off;
}

void pack_bools(uint32_t* out, const uint8_t* x, int64_t count) {
  const auto pack_word = [](const uint8_t* items) {
    uint32_t clear = 0;
    UNROLL for (int i = 0; i < 32; i += kWidth) {
      clear |= top_bits(load_items<1>(items + i) == 0) << i;
    }
    return ~clear;
  };
  for (; count >= 32; count -= 32, x += 32) *out++ = pack_word(x);
  if (count) *out = pack_word(Tail<1>(x, count).items);
}

// Compares floats as integers, which serves every format and ignores the denormal mode.
template <int Size>
void pack_signs(uint32_t* out, uint32_t* window, const uint8_t* x, int64_t count, int32_t one,
                int32_t infinity) {
  const auto pack_word = [&](const uint8_t* items, uint32_t used) {
    uint32_t below = 0, outside = 0;
    UNROLL for (int i = 0; i < 32; i += kWidth) {
      const Ints value = load_items<Size>(items + i * Size);
      const Ints magnitude = value & static_cast<int32_t>(low_bits(Size * 8 - 1));
      below |= top_bits((value & -magnitude) | (infinity - magnitude)) << i;
      outside |= top_bits(one - magnitude) << i;
    }
    *out++ = ~below & used;
    if (window) *window++ = ~outside & used;
  };
  for (; count >= 32; count -= 32, x += 32 * Size) pack_word(x, ~0u);
  if (count) pack_word(Tail<Size>(x, count).items, low_bits(count));
}

void split_rows(uint32_t* out, const uint32_t* joined, int64_t rows, int64_t length) {
  const int64_t words = ceil_div(length, 32);
  for (int64_t word = 0; word < words; ++word) {
    const uint32_t used = low_bits(lesser(32, length - 32 * word));
    uint64_t start = 32 * word;
#pragma GCC unroll 4
    for (int64_t row = 0; row < rows; ++row, start += length) {
      out[row * words + word] = load<uint64_t>(joined + start / 32) >> start % 32 & used;
    }
  }
}

template <int Size>
void unpack(uint8_t* out, const uint8_t* bits, int64_t count, int32_t off, int32_t on) {
  const auto unpack_word = [=](uint8_t* items, uint32_t word) {
    UNROLL for (int i = 0; i < 32; i += kWidth) {
      store_items<Size>(items + i * Size, select(word, i, splat<Ints>(off), splat<Ints>(on)));
    }
  };
  for (; count >= 32; count -= 32, bits += 4, out += 32 * Size) {
    unpack_word(out, load<uint32_t>(bits));
  }
  if (count) {
    uint8_t items[32 * Size];
    unpack_word(items, load_bits(bits, 0, count));
    std::memcpy(out, items, count * Size);
  }
}

void scale(uint8_t* out, const uint8_t* x, bool x_is_scalar, const uint8_t* bits, int64_t count,
           float off, float on) {
  if (x_is_scalar) {
    off *= load<float>(x), on *= load<float>(x);
    return unpack<4>(out, bits, count, load<int32_t>(&off), load<int32_t>(&on));
  }
  const Ints offs = Ints(splat<Floats>(off)), ons = Ints(splat<Floats>(on));
  const auto scale_word = [=](uint8_t* to, const uint8_t* from, uint32_t word) {
    UNROLL for (int i = 0; i < 32; i += kWidth) {
      store(to + i * 4, load<Floats>(from + i * 4) * Floats(select(word, i, offs, ons)));
    }
  };
  for (; count >= 32; count -= 32, bits += 4, x += 128, out += 128) {
    scale_word(out, x, load<uint32_t>(bits));
  }
  if (count) {
    Tail<4> tail(x, count);
    scale_word(tail.items, tail.items, load_bits(bits, 0, count));
    std::memcpy(out, tail.items, count * 4);
  }
}

}  // namespace
}  // namespace flexgrad
