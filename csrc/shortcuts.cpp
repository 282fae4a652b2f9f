// Entry points on contiguous matrices. Each takes one record, since ctypes pays for every argument.
#include <array>

#include "flexgrad.h"

namespace {

struct Matrix {
  Matrix(int64_t address, int64_t item, int64_t rows, int64_t columns)
      : layout{address, item, 2, rows, columns, columns, 1} {}
  operator FgTensor() const { return layout[0] ? layout.data() : nullptr; }

  std::array<int64_t, 7> layout;
};

}  // namespace

int fg_pack_signs_dense(const FgPackSigns* c) {
  const int64_t words = (c->length + 31) / 32;
  return fg_pack_signs(Matrix(c->out, 4, c->rows, words), Matrix(c->window, 4, c->rows, words),
                       Matrix(c->x, 4, c->rows, c->length), 0x3f800000, 0x7f800000, c->threads);
}

int fg_scale_dense(const FgScale* c) {
  return fg_scale(Matrix(c->out, 4, c->rows, c->length), Matrix(c->x, 4, c->rows, c->length),
                  Matrix(c->words, 1, c->rows, c->row_bytes), c->off, c->on, c->threads);
}

int fg_gate_dense(const FgGate* c) {
  const auto words = [c](int64_t address) { return Matrix(address, 1, c->rows, c->row_bytes); };
  return fg_gate(words(c->out), words(c->a), words(c->b), c->length, c->gate, c->threads);
}

int fg_packed_matmul_dense(const FgPackedMatmul* c) {
  return fg_packed_matmul(
      Matrix(c->out, 4, c->a_rows, c->b_rows), Matrix(c->a, 1, c->a_rows, c->a_row_bytes),
      Matrix(c->b, 1, c->b_rows, c->b_row_bytes), c->length, c->a_off, c->b_off, true, c->threads);
}
