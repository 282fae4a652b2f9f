// AVX-512 as Skylake has it, with no instruction that counts bits.
#include "avx512.h"

namespace flexgrad {
namespace {

inline Bytes load_table(const uint8_t* from) {
  return Bytes(_mm512_broadcast_i32x4(load<__m128i>(from)));
}

inline Bytes look_up(Bytes table, Bytes indices) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

inline Bytes zip_low(Bytes a, Bytes b) {
  return Bytes(_mm512_unpacklo_epi8(__m512i(a), __m512i(b)));
}

inline Bytes zip_high(Bytes a, Bytes b) {
  return Bytes(_mm512_unpackhi_epi8(__m512i(a), __m512i(b)));
}

inline Bytes popcounts(Bytes bytes) {
  const Bytes table = load_table(kNibblePopcounts);
  return look_up(table, bytes & 15) + look_up(table, Bytes(Shorts(bytes) >> 4) & 15);
}

}  // namespace
}  // namespace flexgrad

#include "../micro/assemble.h"
#include "../micro/squares.h"
#include "../micro/panels.h"

constexpr flexgrad::Microkernels flexgrad::kAvx512Bw = with_panels(with_squares(assemble()));
