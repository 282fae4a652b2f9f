// Prints the most products per second that one core could give each matrix kernel: the rate of its
// innermost instructions, with no packing, table building or memory traffic around them.
#include <algorithm>
#include <chrono>
#include <cstdio>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define WIDTH 64
#define LOOK_UP(table, index) _mm512_shuffle_epi8(__m512i(table), __m512i(index))
#elif defined(__AVX2__)
#include <immintrin.h>
#define WIDTH 32
#define LOOK_UP(table, index) _mm256_shuffle_epi8(__m256i(table), __m256i(index))
#else
#include <arm_neon.h>
#define WIDTH 16
#define LOOK_UP(table, index) vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index))
#endif
#ifdef __x86_64__
#define OPAQUE(value) asm volatile("" : "+v"(value))
#else
#define OPAQUE(value) asm volatile("" : "+w"(value))
#endif

using Bytes = unsigned char __attribute__((vector_size(WIDTH)));
using Floats = float __attribute__((vector_size(WIDTH)));
constexpr int kSums = 10, kRounds = 2000000;

// `term(i)` is added to the i-th of several independent sums. The fastest of many tries counts.
template <class Vector, class Term>
double terms_per_second(Term term) {
  double best = 0;
  for (int attempt = 0; attempt < 30; ++attempt) {
    Vector sums[kSums] = {};
    auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 10
      for (int i = 0; i < kSums; ++i) {
        Vector sum = sums[i] + term(i);
        OPAQUE(sum);
        sums[i] = sum;
      }
    }
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, 1.0 * kSums * kRounds / seconds.count());
  }
  return best;
}

double bit_products_per_second() {
#ifdef __AVX512VPOPCNTDQ__
  using Words = unsigned __attribute__((vector_size(WIDTH)));
  __m512i operand = {}, ones[kSums] = {};
  // Five instructions serve two vectors of bits.
  return 2 * WIDTH * 8 * terms_per_second<Words>([operand, ones](int i) mutable {
           OPAQUE(operand);
           const __m512i before = ones[i];
           ones[i] = _mm512_ternarylogic_epi32(before, operand, operand, 0x96);
           return Words(_mm512_popcnt_epi32(
               _mm512_ternarylogic_epi32(operand ^ before, before, ones[i], 0xd4)));
         });
#else
  Bytes index = {};
  // A byte of a look-up serves 4 bits of 2 rows.
  return WIDTH * 8 * terms_per_second<Bytes>([index](int) mutable {
           OPAQUE(index);
           return Bytes(LOOK_UP(index, index));
         });
#endif
}

int main() {
  static volatile Floats table[kSums];
  double loads = terms_per_second<Floats>([](int i) -> Floats { return table[i]; });
  // A loaded float stands for up to 7 bits.
  std::printf("%g %g\n", bit_products_per_second(), loads * (WIDTH / 4) * 7);
}
