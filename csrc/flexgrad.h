// The C ABI, which src/flexgrad/kernels/cpu.py calls after checking every shape and dtype.
#pragma once

#include <cstdint>

// A tensor is described by int64s: address, item size, number of dims, sizes, strides in items.
// Unless a function says otherwise, the last stride is 1. Outputs are contiguous and not empty.
using FgTensor = const int64_t*;

enum FgStatus : int { kOk, kOutOfMemory, kNoStorage, kUnsupportedPath };

#pragma GCC visibility push(default)
extern "C" {

// The name of the index-th path that this CPU can run, fastest first, or null past the end.
const char* fg_supported_path(int index);
const char* fg_current_path();
int fg_select_path(const char* name);

// x holds bools.
int fg_pack(FgTensor out, FgTensor x, int threads);
// x holds 16- or 32-bit floats in which 1 and infinity have the given bits. window may be null.
int fg_pack_signs(FgTensor out, FgTensor window, FgTensor x, int64_t one, int64_t infinity,
                  int threads);
// out has items of 1, 2 or 4 bytes, which get the bit patterns off and on.
int fg_unpack(FgTensor out, FgTensor words, int64_t off, int64_t on, int threads);
// x is float32, and its last stride may be 0.
int fg_scale(FgTensor out, FgTensor x, FgTensor words, double off, double on, int threads);
// gate is 0 for AND, 1 for OR and 2 for XOR. out may have words of any size, and gets zero padding.
int fg_gate(FgTensor out, FgTensor a, FgTensor b, int64_t length, int gate, int threads);
int fg_popcount(FgTensor out, FgTensor words, int64_t length, int threads);

// 0 <= count < length if wrap, and |count| <= length otherwise.
int fg_shift(FgTensor out, FgTensor words, int64_t length, int64_t count, int wrap, int threads);
// view describes a tensor of single bits, with its offset in place of the address.
int fg_gather(FgTensor out, FgTensor words, int64_t length, FgTensor view, int threads);
// source does not overlap words.
int fg_scatter(FgTensor words, int64_t length, FgTensor view, FgTensor source);

// out is float32 or int32, and length is below 2**30.
int fg_packed_matmul(FgTensor out, FgTensor a, FgTensor b, int64_t length, int a_off, int b_off,
                     int as_float, int threads);
// x is float32 with any strides.
int fg_float_matmul(FgTensor out, FgTensor x, FgTensor words, int off, int transposed, int threads);

// Four of the above on contiguous matrices, given by their addresses. Floats are float32, and a
// window of 0 is none.
struct FgPackSigns {
  int64_t out, window, x, rows, length, threads;
};
struct FgScale {
  int64_t out, x, words, rows, length, row_bytes, threads;
  double off, on;
};
struct FgGate {
  int64_t out, a, b, rows, length, row_bytes, gate, threads;
};
struct FgPackedMatmul {
  int64_t out, a, b, a_rows, b_rows, a_row_bytes, b_row_bytes, length, a_off, b_off, threads;
};
int fg_pack_signs_dense(const FgPackSigns* call);
int fg_scale_dense(const FgScale* call);
int fg_gate_dense(const FgGate* call);
int fg_packed_matmul_dense(const FgPackedMatmul* call);

// Convolutions. Floats are float32 of shape (N, C, H, W), contiguous or channels-last, words have
// shape (N, H, W, words), and csrc/conv/images.h lists the numbers in geometry, all below 2**24.
// A float weight, like the weight's gradient, is channels-last.
int fg_conv_patches(FgTensor out, FgTensor words, int off, FgTensor weight, int weight_off,
                    int weight_is_float, const int64_t* geometry, int threads);
// If transposed, x is the output's gradient and out is the input's.
int fg_conv_spread(FgTensor out, FgTensor x, FgTensor weight, int off, int transposed,
                   const int64_t* geometry, int threads);
int fg_conv_weight_grad(FgTensor out, FgTensor grad, FgTensor words, int off,
                        const int64_t* geometry, int threads);
// product says what is written: 0 the output, 1 the input, 2 the weight. weight has the shape
// (blocks of groups, H, W, out, in, 32 groups). For 2, a leading dim holds zeroed partial sums.
int fg_conv_narrow(FgTensor input, int off, int input_is_float, FgTensor output, FgTensor weight,
                   int product, const int64_t* geometry, int threads);

// moment is float32, bfloat16, or int8 with one float32 per row in scales (otherwise null).
int fg_bop_step(FgTensor words, FgTensor moment, FgTensor scales, FgTensor grad, double lr,
                double threshold, int64_t seed, int64_t first_row, int threads);
// The same step, on two dims, for the gradient x @ bits.
int fg_bop_fused_step(FgTensor words, FgTensor moment, FgTensor scales, FgTensor x, FgTensor bits,
                      int off, double lr, double threshold, int64_t seed, int64_t first_row,
                      int threads);

// Copies into new memory, around the caches.
int fg_copy_large(uint8_t* to, const uint8_t* from, int64_t bytes, int threads);

// runs is int32 (n, 3): start, count and cohort, in order of start, and n may be 0. patterns is
// int32 (m, 7), as in patterns.h, where m = min(4 n, size / 16 + n / 4) + 3 always suffices.
int fg_list_patterns(FgTensor patterns, int64_t size, FgTensor runs, int64_t cohorts);
// The first tensors are `size` float32 values each, in one dense layout. terms holds 4 floats a
// cohort. mean, gradient and before may be null, and a gradient implies root. places is runs or,
// if `swept`, patterns.
int fg_redo_young(FgTensor values, FgTensor mean, FgTensor second, FgTensor gradient,
                  FgTensor before, int64_t size, FgTensor places, const float* terms,
                  int64_t cohorts, int swept, double lr, double decay, int root, int threads);
int fg_redo_averaged(FgTensor values, FgTensor average, FgTensor gradient, int64_t size,
                     FgTensor runs, const float* terms, int64_t cohorts, int threads);
int fg_copy_young(FgTensor out, FgTensor values, int64_t size, FgTensor runs, const float* terms,
                  int64_t cohorts, int threads);
// Whether this CPU can run the loops that take patterns.
int fg_can_step_young();
// The rules, their states (null if unused) and their 7 constants are listed in kernels/young.py.
// The last `tail` entries round as in torch's scalar loop.
int fg_step_young(FgTensor values, FgTensor gradient, FgTensor first, FgTensor second,
                  FgTensor third, int64_t size, FgTensor patterns, const float* terms,
                  int64_t cohorts, int rule, const float* constants, int64_t tail, int threads);
}
#pragma GCC visibility pop
