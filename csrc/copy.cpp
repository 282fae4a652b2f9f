// The copy at the heart of growing a large tensor.
#include "parallel.h"
#include "tensor.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace flexgrad {
namespace {

// Going around the caches spares reading the target, and leaves the interpreter's lines in place.
void stream(uint8_t* to, const uint8_t* from, int64_t bytes) {
  int64_t at = 0;
#ifdef __x86_64__
  for (; reinterpret_cast<uintptr_t>(to) % 16 == 0 && at + 64 <= bytes; at += 64) {
    __builtin_prefetch(from + at + 1024, 0, 0);
    for (int64_t i = at; i < at + 64; i += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), load<__m128i>(from + i));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to + at, from + at, bytes - at);
}

}  // namespace
}  // namespace flexgrad

using namespace flexgrad;

int fg_copy_large(uint8_t* to, const uint8_t* from, int64_t bytes, int threads) {
  return guarded([&] {
    constexpr int64_t kSpan = 1 << 18;
    parallel_for(ceil_div(bytes, kSpan), kSpan / 4, threads, [&](int64_t span) {
      stream(to + span * kSpan, from + span * kSpan, lesser(kSpan, bytes - span * kSpan));
    });
  });
}
