// Moves that gain from a shuffle across whole vectors. They need:
//
//   Ints load_first(from, count), store_first(to, Ints, count)   up to `count` lanes
//   Ints pick(a, b, lanes)                                       any lanes of a and then b
#pragma once

#include "elementwise.h"

namespace flexgrad {
namespace {

// A whole square is turned in registers, so that each cache line is touched once.
[[gnu::always_inline]] inline void transpose_square(uint8_t* to, int64_t to_stride,
                                                    const uint8_t* from, int64_t from_stride,
                                                    int64_t rows, int64_t columns) {
  const Uints low = lane_numbers() / 2 + lane_numbers() % 2 * kWidth, high = low + kWidth / 2;
  Ints square[kWidth];
  UNROLL for (int i = 0; i < kWidth; ++i) {
    square[i] = i < rows ? load_first(from + i * from_stride, columns) : Ints{};
  }
  UNROLL for (int round = 0; round < __builtin_ctz(kWidth); ++round) {
    Ints zipped[kWidth];
    UNROLL for (int i = 0; i < kWidth / 2; ++i) {
      zipped[2 * i] = pick(square[i], square[i + kWidth / 2], low);
      zipped[2 * i + 1] = pick(square[i], square[i + kWidth / 2], high);
    }
    UNROLL for (int i = 0; i < kWidth; ++i)
      square[i] = zipped[i];
  }
  UNROLL for (int i = 0; i < kWidth; ++i) {
    if (i < columns) store_first(to + i * to_stride, square[i], rows);
  }
}

void transpose_by_squares(uint8_t* to, int64_t to_stride, const uint8_t* from, int64_t from_stride,
                          int64_t rows, int64_t columns) {
  for (int64_t j = 0; j < columns; j += kWidth) {
    for (int64_t i = 0; i < rows; i += kWidth) {
      uint8_t* target = to + j * to_stride + i * 4;
      const uint8_t* source = from + i * from_stride + j * 4;
      if (i + kWidth <= rows && j + kWidth <= columns) {
        transpose_square(target, to_stride, source, from_stride, kWidth, kWidth);
      } else {
        transpose_square(target, to_stride, source, from_stride, rows - i, columns - j);
      }
    }
  }
}

void split_rows_by_lanes(uint32_t* out, const uint32_t* joined, int64_t rows, int64_t length) {
  if (length > 32) return split_rows(out, joined, rows, length);
  for (int64_t row = 0; row < rows; row += kWidth) {
    const uint32_t* words = joined + row * length / 32;
    const Uints starts = lane_numbers() * uint32_t(length) + uint32_t(row * length % 32);
    const Uints low = Uints(pick(load<Ints>(words), Ints{}, starts / 32));
    const Uints high = Uints(pick(load<Ints>(words + 1), Ints{}, starts / 32));
    const Uints bits = low >> starts % 32 | high << 1 << (31 - starts % 32);
    store_first(out + row, Ints(bits & uint32_t(low_bits(length))), rows - row);
  }
}

constexpr Microkernels with_squares(Microkernels micro) {
  micro.split_rows = split_rows_by_lanes;
  micro.transpose = transpose_by_squares;
  return micro;
}

}  // namespace
}  // namespace flexgrad
