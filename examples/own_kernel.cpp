// y = x ^ ((x << shift) & key), on rows of bits that are held in float32 words.
// Nothing here knows about flexgrad: words go in, and words or one float per bit come out.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

// Words are copied as bytes and never used as floats: many bit patterns are NaNs.
uint32_t load(const float* row, int64_t index) {
  uint32_t word;
  std::memcpy(&word, row + index, sizeof word);
  return word;
}

uint32_t load_shifted(const float* row, int64_t index, int64_t shift) {
  const uint32_t carry = index > 0 ? load(row, index - 1) >> (32 - shift) : 0;
  return load(row, index) << shift | carry;
}

// Writes a word's 32 bits as 0.0 and 1.0. The table lets the compiler vectorise the loop.
void spread(uint32_t word, float* out) {
  static constexpr uint32_t masks[8] = {1, 2, 4, 8, 16, 32, 64, 128};
  for (int byte = 0; byte < 4; ++byte, word >>= 8, out += 8)
    for (int bit = 0; bit < 8; ++bit) out[bit] = word & masks[bit] ? 1.0f : 0.0f;
}

void check(const at::Tensor& x, const at::Tensor& key, int64_t shift) {
  TORCH_CHECK(x.dim() == 2 && key.dim() == 1 && x.size(1) == key.size(0),
              "expected x of shape (batch, words) and key of shape (words)");
  TORCH_CHECK(x.is_contiguous() && key.is_contiguous(), "expected contiguous words");
  TORCH_CHECK(0 < shift && shift < 32, "expected a shift from 1 to 31");
}

at::Tensor mix(const at::Tensor& x, const at::Tensor& key, int64_t shift) {
  check(x, key, shift);
  const int64_t batch = x.size(0), words = x.size(1);
  at::Tensor y = at::empty(x.sizes(), x.options());
  const float *in = x.const_data_ptr<float>(), *k = key.const_data_ptr<float>();
  float* out = y.mutable_data_ptr<float>();
  for (int64_t row = 0; row < batch; ++row, in += words, out += words)
    for (int64_t i = 0; i < words; ++i) {
      const uint32_t word = load(in, i) ^ (load_shifted(in, i, shift) & load(k, i));
      std::memcpy(out + i, &word, sizeof word);
    }
  return y;
}

// The gradients of y = x + t - 2xt, where t = (x << shift) * key. Both have the shape of `grad`.
std::tuple<at::Tensor, at::Tensor> mix_backward(const at::Tensor& grad, const at::Tensor& x,
                                                const at::Tensor& key, int64_t shift) {
  check(x, key, shift);
  const int64_t batch = x.size(0), words = x.size(1), bits = 32 * words;
  TORCH_CHECK(grad.is_contiguous() && grad.sizes() == at::IntArrayRef({batch, bits}),
              "expected a contiguous gradient with one float per bit");
  at::Tensor grad_x = at::empty(grad.sizes(), grad.options());
  at::Tensor grad_key = at::empty(grad.sizes(), grad.options());
  const float *in = x.const_data_ptr<float>(), *g = grad.const_data_ptr<float>();
  float *gx = grad_x.mutable_data_ptr<float>(), *gk = grad_key.mutable_data_ptr<float>();

  std::vector<float> k(bits), padded(shift + bits);
  for (int64_t i = 0; i < words; ++i) spread(load(key.const_data_ptr<float>(), i), &k[32 * i]);
  const float* shifted = padded.data();
  float* value = padded.data() + shift;
  for (int64_t row = 0; row < batch; ++row, in += words, g += bits, gx += bits, gk += bits) {
    for (int64_t i = 0; i < words; ++i) spread(load(in, i), value + 32 * i);
    for (int64_t i = 0; i < bits; ++i) {
      gx[i] = g[i] * (1 - 2 * shifted[i] * k[i]);
      gk[i] = g[i] * (1 - 2 * value[i]) * shifted[i];
    }
    for (int64_t i = shift; i < bits; ++i) gx[i - shift] += g[i] * (1 - 2 * value[i]) * k[i];
  }
  return {grad_x, grad_key};
}

}  // namespace

TORCH_LIBRARY(own_kernel, m) {
  m.def("mix(Tensor x, Tensor key, int shift) -> Tensor");
  m.def("mix_backward(Tensor grad, Tensor x, Tensor key, int shift) -> (Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(own_kernel, CPU, m) {
  m.impl("mix", mix);
  m.impl("mix_backward", mix_backward);
}
