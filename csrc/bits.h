// Reads and writes runs of bits, touching no byte that a run does not reach.
#pragma once

#include <cstdint>
#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are read as little-endian");

// Internal linkage, because each instruction set compiles its own copy: the linker must not hand
// an AVX-512 copy to the portable path.
namespace {

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr uint64_t low_bits(int64_t count) { return (uint64_t{1} << count) - 1; }

template <class T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The most bits that fit a 64-bit load at any offset within a byte.
constexpr int kMaxField = 56;

// 1 to 8 bytes, by two loads that may overlap.
inline uint64_t load_bytes(const uint8_t* from, int64_t count) {
  if (count >= 4) {
    return load<uint32_t>(from) | uint64_t{load<uint32_t>(from + count - 4)} << (count - 4) * 8;
  }
  if (count >= 2) {
    return load<uint16_t>(from) | uint64_t{load<uint16_t>(from + count - 2)} << (count - 2) * 8;
  }
  return *from;
}

inline void store_bytes(uint8_t* to, int64_t count, uint64_t value) {
  if (count >= 4) {
    store<uint32_t>(to, value);
    store<uint32_t>(to + count - 4, value >> (count - 4) * 8);
  } else if (count >= 2) {
    store<uint16_t>(to, value);
    store<uint16_t>(to + count - 2, value >> (count - 2) * 8);
  } else {
    *to = value;
  }
}

// 1 <= count <= kMaxField, here and in store_bits.
inline uint64_t load_bits(const uint8_t* row, uint64_t start, int64_t count) {
  const int skip = start % 8;
  return load_bytes(row + start / 8, (skip + count + 7) >> 3) >> skip & low_bits(count);
}

inline void store_bits(uint8_t* row, uint64_t start, int64_t count, uint64_t value) {
  const int skip = start % 8;
  const int64_t bytes = (skip + count + 7) >> 3;
  const uint64_t old = load_bytes(row + start / 8, bytes);
  store_bytes(row + start / 8, bytes, old ^ ((old ^ value << skip) & low_bits(count) << skip));
}

inline void copy_bits(uint8_t* __restrict to, int64_t to_start, const uint8_t* __restrict from,
                      int64_t from_start, int64_t count) {
  const auto advance = [&](int64_t bits) { to_start += bits, from_start += bits, count -= bits; };
  const auto copy_field = [&](int64_t bits) {
    store_bits(to, to_start, bits, load_bits(from, from_start, bits));
    advance(bits);
  };
  if (count > 64 && to_start % 8) copy_field(8 - to_start % 8);
  if (count >= 64 && to_start % 8 == 0) {
    uint8_t* target = to + to_start / 8;
    const uint8_t* source = from + from_start / 8;
    const int64_t bytes = count / 64 * 8;
    if (const int skip = from_start % 8) {
      for (int64_t i = 0; i < bytes; i += 8) {
        const uint64_t low = load<uint64_t>(source + i), high = load<uint64_t>(source + i + 1);
        store(target + i, low >> skip | high << (8 - skip));
      }
    } else {
      std::memcpy(target, source, bytes);
    }
    advance(bytes * 8);
  }
  while (count > 0) copy_field(lesser(count, kMaxField));
}

// Fills `Size` bytes with the first `count` bits of `from`, and zeros after them.
template <int Size>
inline void copy_padded(uint8_t* to, const uint8_t* from, int64_t count) {
  if (count >= Size * 8) {
    std::memcpy(to, from, Size);
    return;
  }
  std::memset(to, 0, Size);
  for (int64_t i = 0; i < count; i += 32) {
    store<uint32_t>(to + i / 8, load_bits(from, i, lesser(32, count - i)));
  }
}

}  // namespace
