// Replaces the AVX-512 intrinsics with SIMDe's, and supplies two that its release 0.7 lacks.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi16_epi32
#define _mm512_cvtepi8_epi32(x) __builtin_convertvector(__v16qs(x), __v16si)
#define _mm512_cvtepi16_epi32(x) __builtin_convertvector(__v16hi(x), __v16si)
