// AVX-512 with VPOPCNTDQ and BITALG, as on Ice Lake, Zen 4 and later.
#include "avx512.h"

namespace flexgrad {
namespace {

inline Bytes popcounts(Bytes bytes) { return Bytes(_mm512_popcnt_epi8(__m512i(bytes))); }

inline Uints popcounts(Uints words) { return Uints(_mm512_popcnt_epi32(__m512i(words))); }

template <int Table>
inline Uints ternary(Uints a, Uints b, Uints c) {
  return Uints(_mm512_ternarylogic_epi32(__m512i(a), __m512i(b), __m512i(c), Table));
}

}  // namespace
}  // namespace flexgrad

#include "../micro/assemble.h"
#include "../micro/words.h"

constexpr flexgrad::Microkernels flexgrad::kAvx512 = with_words(with_squares(assemble()));
