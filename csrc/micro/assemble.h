// Builds the microkernels from the primitives that an instruction set has defined:
//
//   Ints widen_bytes(from), widen_shorts(from)          load and sign-extend
//   store_as_bytes(to, Ints), store_as_shorts(to, Ints) store values that fit
//   uint32_t top_bits(Ints)                             the sign bit of each lane
//   Bytes popcounts(Bytes)                              the set bits in each byte
//   Longs sum_bytes(Bytes)                              the sum of each eight
//
// One with a byte shuffle also includes panels.h, which needs, within each 128-bit lane:
//
//   Bytes load_table(from)                              16 bytes, the same in every lane
//   Bytes look_up(table, indices)
//   Bytes zip_low(a, b), zip_high(a, b)                 interleave the halves' bytes
#pragma once

#include "bop.h"
#include "elementwise.h"
#include "multiply.h"
#include "popcount.h"
#include "tables.h"
#include "transpose.h"

namespace flexgrad {
namespace {

constexpr Microkernels assemble() {
  Microkernels micro{};
  micro.vector_bytes = kVectorBytes;
  micro.pack_bools = pack_bools;
  micro.pack_signs[1] = pack_signs<2>;
  micro.pack_signs[2] = pack_signs<4>;
  micro.unpack[0] = unpack<1>;
  micro.unpack[1] = unpack<2>;
  micro.unpack[2] = unpack<4>;
  micro.scale = scale;
  micro.split_rows = split_rows;
  micro.popcount = popcount;
  micro.distances = distances;
  micro.write_products = write_products;
  micro.table_pass[0] = table_pass<4, 4, 4, 4, 4, 4, 4, 4>;
  micro.table_pass[1] = table_pass<6, 6, 5, 5, 5, 5>;
  micro.table_pass[2] = table_pass<7, 7, 6, 6, 6>;  // 28 KB, for an L1 cache of 32.
  micro.multiply_add = multiply_add;
  micro.transpose = transpose;
  micro.transpose_bits = transpose_bits;
  micro.bop[0] = bop<1>;
  micro.bop[1] = bop<2>;
  micro.bop[2] = bop<4>;
  return micro;
}

}  // namespace
}  // namespace flexgrad
