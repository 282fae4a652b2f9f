// Checks the C ABI against loops over single bits, on random shapes and strides, on every path
// that the CPU supports. It needs no Python, so it also runs under emulators and sanitizers.
// Usage: check_native ROUNDS EXPECTED_BEST_PATH
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "../../csrc/flexgrad.h"

#define CHECK(condition)                                                                     \
  if (!(condition)) {                                                                        \
    std::printf("%s, line %d: %s\n", fg_current_path(), __LINE__, #condition), std::exit(1); \
  }

namespace {

std::mt19937_64 random_bits;
bool far_rows = false;  // Puts the last row more than 2**31 items after the first.

int64_t below(int64_t limit) { return random_bits() % limit; }
int threads() { return 1 + below(3); }

// Often next to a multiple of a tile's side.
int64_t size_up_to(int64_t limit) {
  if (below(2)) return 1 + below(below(2) ? limit : std::min<int64_t>(limit, 40));
  const int64_t side = below(4) ? 4 << below(7) : 240;
  return std::clamp<int64_t>(side * (1 + below(3)) + below(3) - 1, 1, limit);
}

// A matrix of random bytes whose allocation ends with its last item, so that ASan sees overruns.
template <class T>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns, bool contiguous = false, bool transposed = false) {
    int64_t stride = (transposed ? rows : columns) + (contiguous || below(2) ? 0 : below(4));
    if (far_rows && !contiguous) stride += INT32_MAX / ((transposed ? columns : rows) - 1) + 1;
    const int64_t strides[] = {transposed ? 1 : stride, transposed ? stride : 1};
    const size_t bytes = ((rows - 1) * strides[0] + (columns - 1) * strides[1] + 1) * sizeof(T);
    if (far_rows) {
      void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      CHECK(memory != MAP_FAILED);
      data_.reset(static_cast<T*>(memory), [bytes](T* data) { munmap(data, bytes); });
    } else {
      data_.reset(static_cast<T*>(std::malloc(bytes)), std::free);
    }
    layout_ = {int64_t(data_.get()), sizeof(T), 2, rows, columns, strides[0], strides[1]};
    for_each([&](int64_t i, int64_t j) {
      (*this)(i, j) = std::is_integral_v<T> ? T(random_bits()) : T((below(81) - 40) / 16.0);
    });
  }

  operator FgTensor() const { return layout_.data(); }
  T& operator()(int64_t i, int64_t j) const { return data_.get()[i * layout_[5] + j * layout_[6]]; }
  bool bit(int64_t i, int64_t j) const { return (*this)(i, j / kBits) >> j % kBits & 1; }
  int value(int64_t i, int64_t j, int off) const { return bit(i, j) ? 1 : off; }

  template <class Body>
  void for_each(Body body) const {
    for (int64_t i = 0; i < layout_[3]; ++i) {
      for (int64_t j = 0; j < layout_[4]; ++j) body(i, j);
    }
  }

  Matrix copy() const {
    Matrix other(layout_[3], layout_[4]);
    for_each([&](int64_t i, int64_t j) { other(i, j) = (*this)(i, j); });
    return other;
  }

  // expected(i, j) gives the first `length` bits of each row, and padding(i, j) the rest.
  template <class Expected, class Padding>
  bool holds(int64_t length, Expected expected, Padding padding) const {
    for (int64_t i = 0; i < layout_[3]; ++i) {
      for (int64_t j = 0; j < layout_[4] * kBits; ++j) {
        if (bit(i, j) != (j < length ? bool(expected(i, j)) : padding(i, j))) return false;
      }
    }
    return true;
  }

  template <class Expected>
  bool holds(int64_t length, Expected expected) const {
    return holds(length, expected, [](int64_t, int64_t) { return false; });
  }

 private:
  static constexpr int kBits = 8 * sizeof(T);
  std::shared_ptr<T> data_;
  std::vector<int64_t> layout_;
};

Matrix<uint8_t> words_of(int64_t rows, int64_t length) { return {rows, (length + 7) / 8}; }
Matrix<uint32_t> new_words(int64_t rows, int64_t length) {
  return {rows, (length + 31) / 32, true};
}

template <class T>
void check_unpack(int64_t rows, int64_t length) {
  const auto words = words_of(rows, length);
  const Matrix<T> out(rows, length, true);
  CHECK(fg_unpack(out, words, -1, 1, threads()) == kOk);
  out.for_each([&](int64_t i, int64_t j) { CHECK(out(i, j) == words.value(i, j, -1)); });
}

void check_elementwise(int64_t rows, int64_t length) {
  const auto signs = new_words(rows, length), window = new_words(rows, length);
  const Matrix<uint8_t> bools(rows, length);
  bools.for_each([&](int64_t i, int64_t j) { bools(i, j) &= 0x81; });
  CHECK(fg_pack(signs, bools, threads()) == kOk && signs.holds(length, bools));

  const Matrix<float> x(rows, length), scaled(rows, length, true);
  CHECK(fg_pack_signs(signs, window, x, 0x3f800000, 0x7f800000, threads()) == kOk);
  CHECK(signs.holds(length, [&](int64_t i, int64_t j) { return x(i, j) >= 0; }));
  CHECK(window.holds(length, [&](int64_t i, int64_t j) { return std::abs(x(i, j)) <= 1; }));
  const Matrix<uint16_t> halves(rows, length);
  CHECK(fg_pack_signs(signs, nullptr, halves, 0x3c00, 0x7c00, threads()) == kOk);
  CHECK(signs.holds(length, [&](int64_t i, int64_t j) {
    return halves(i, j) <= 0x7c00 || halves(i, j) == 0x8000;
  }));

  check_unpack<int8_t>(rows, length);
  check_unpack<int16_t>(rows, length);
  check_unpack<int32_t>(rows, length);

  const auto words = words_of(rows, length);
  CHECK(fg_scale(scaled, x, words, -3, 1, threads()) == kOk);
  const auto others = words_of(rows, length);
  const int gate = below(3);
  CHECK(fg_gate(signs, words, others, length, gate, threads()) == kOk);
  CHECK(signs.holds(length, [&](int64_t i, int64_t j) {
    const int set = words.bit(i, j) + others.bit(i, j);
    return gate == 0 ? set == 2 : gate == 1 ? set > 0 : set == 1;
  }));
  const Matrix<int64_t> counts(rows, 1, true);
  CHECK(fg_popcount(counts, words, length, threads()) == kOk);
  x.for_each([&](int64_t i, int64_t j) {
    CHECK(scaled(i, j) == x(i, j) * words.value(i, j, -3));
    counts(i, 0) -= words.bit(i, j);
  });
  counts.for_each([&](int64_t i, int64_t j) { CHECK(counts(i, j) == 0); });
}

void check_layout(int64_t rows, int64_t length) {
  const auto words = words_of(rows, length);
  const bool wrap = below(2);
  const int64_t count = wrap ? below(length) : below(2 * length + 1) - length;
  const auto shifted = new_words(rows, length);
  CHECK(fg_shift(shifted, words, length, count, wrap, threads()) == kOk);
  CHECK(shifted.holds(length, [&](int64_t i, int64_t j) {
    const int64_t from = wrap ? (j - count + length) % length : j - count;
    return from >= 0 && from < length && words.bit(i, from);
  }));

  // A view with an inner dim of stride 0 to 3, first or last, that often ends on the last bit.
  const int64_t total = rows * length, step = below(2) ? 1 : below(4);
  const int64_t inner = size_up_to(step ? (total - 1) / step + 1 : 70);
  const int64_t span = (inner - 1) * step + 1, jump = span + below(9);
  const int64_t outer = size_up_to((total - span) / jump + 1);
  const int64_t room = total - span - (outer - 1) * jump,
                offset = below(2) ? room : below(room + 1);
  const bool swap = below(2);
  const int64_t height = swap ? inner : outer, width = swap ? outer : inner;
  const int64_t view[] = {offset, 1, 2, height, width, swap ? step : jump, swap ? jump : step};
  const auto position = [&](int64_t i, int64_t j) { return offset + i * view[5] + j * view[6]; };
  const auto out = new_words(height, width);
  CHECK(fg_gather(out, words, length, view, threads()) == kOk);
  CHECK(out.holds(width, [&](int64_t i, int64_t j) {
    return words.bit(position(i, j) / length, position(i, j) % length);
  }));

  const auto source = words_of(height, width), expected = words.copy();
  CHECK(fg_scatter(words, length, view, source) == kOk);
  for (int64_t n = 0; n < height * width; ++n) {
    const int64_t at = position(n / width, n % width), i = at / length, j = at % length;
    expected(i, j / 8) ^= (expected.bit(i, j) != source.bit(n / width, n % width)) << j % 8;
  }
  words.for_each([&](int64_t i, int64_t j) { CHECK(words(i, j) == expected(i, j)); });
}

// The floats are sixteenths, so every sum is exact.
void check_products(int64_t rows, int64_t depth, int64_t columns) {
  const int a_off = -below(2), b_off = -below(2);
  const bool transposed = below(2);
  const auto a = words_of(rows, depth), b = words_of(columns, depth);
  const auto c = transposed ? b : words_of(depth, columns);
  const Matrix<float> x(rows, depth, false, below(2));
  const Matrix<float> packed(rows, columns, true), mixed(rows, columns, true);
  CHECK(fg_packed_matmul(packed, a, b, depth, a_off, b_off, true, threads()) == kOk);
  CHECK(fg_float_matmul(mixed, x, c, b_off, transposed, threads()) == kOk);
  packed.for_each([&](int64_t i, int64_t j) {
    int count = 0;
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      count += a.value(i, k, a_off) * b.value(j, k, b_off);
      sum += x(i, k) * (transposed ? c.value(j, k, b_off) : c.value(k, j, b_off));
    }
    CHECK(packed(i, j) == count && mixed(i, j) == sum);
  });
}

// The entry points on contiguous matrices.
void check_dense(int64_t rows, int64_t length, int64_t columns) {
  const auto at = [](FgTensor tensor) { return tensor[0]; };
  const Matrix<float> x(rows, length, true), scaled(rows, length, true), out(rows, columns, true);
  const auto signs = new_words(rows, length), window = new_words(rows, length);
  const auto both = new_words(rows, length);
  const int64_t row_bytes = (length + 31) / 32 * 4;
  const Matrix<uint8_t> b(columns, (length + 7) / 8, true);

  const FgPackSigns pack{at(signs), at(window), at(x), rows, length, threads()};
  const FgGate gate{at(both), at(signs), at(window), rows, length, row_bytes, 0, threads()};
  const FgScale scale{at(scaled), at(x), at(both), rows, length, row_bytes, threads(), -3, 2};
  const FgPackedMatmul product{at(out),          at(signs), at(b), rows, columns,  row_bytes,
                               (length + 7) / 8, length,    -1,    0,    threads()};
  CHECK(fg_pack_signs_dense(&pack) == kOk && fg_gate_dense(&gate) == kOk);
  CHECK(fg_scale_dense(&scale) == kOk && fg_packed_matmul_dense(&product) == kOk);
  x.for_each([&](int64_t i, int64_t j) {
    CHECK(scaled(i, j) == x(i, j) * (x(i, j) >= 0 && x(i, j) <= 1 ? 2 : -3));
  });
  out.for_each([&](int64_t i, int64_t j) {
    int sum = 0;
    for (int64_t k = 0; k < length; ++k) sum += (x(i, k) >= 0 ? 1 : -1) * b.bit(j, k);
    CHECK(out(i, j) == sum);
  });
}

float widen(float moment, float) { return moment; }
float widen(int8_t moment, float scale) { return moment * scale; }
float widen(uint16_t moment, float) {
  const uint32_t bits = uint32_t{moment} << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

// The ordinary step against its formula, and the fused one on the portable path against that.
template <class T>
void check_bop(int64_t rows, int64_t depth, int64_t length) {
  const Matrix<float> x(rows, depth, false, true), grad(rows, length, true), scales(rows, 1);
  const auto inputs = words_of(depth, length), words = words_of(rows, length);
  const Matrix<T> moment(rows, length);
  if constexpr (sizeof(T) == 2) {
    moment.for_each([&](int64_t i, int64_t j) { moment(i, j) = (moment(i, j) & 0x80ff) | 0x3f00; });
  }
  const auto old_words = words.copy();
  const auto old_moment = moment.copy();
  const auto old_scales = scales.copy();
  const auto if_int8 = [](FgTensor tensor) { return sizeof(T) == 1 ? tensor : nullptr; };
  const int64_t seed = random_bits();
  CHECK(fg_float_matmul(grad, x, inputs, -1, false, threads()) == kOk);
  CHECK(fg_bop_step(words, moment, if_int8(scales), grad, 0.25, 0.5, seed, 3, threads()) == kOk);

  const auto updated = [&](int64_t i, int64_t j) {
    return widen(old_moment(i, j), old_scales(i, 0)) * 0.75f + grad(i, j) * 0.25f;
  };
  const auto was = [&](int64_t i, int64_t j) { return old_words.bit(i, j); };
  const auto now = [&](int64_t i, int64_t j) {
    return was(i, j) != (updated(i, j) * old_words.value(i, j, -1) > 0.5f);
  };
  CHECK(words.holds(length, now, was));
  moment.for_each([&](int64_t i, int64_t j) {
    const float exact = updated(i, j), error = std::abs(widen(moment(i, j), scales(i, 0)) - exact);
    CHECK(error <= (sizeof(T) == 1   ? 1.001 * scales(i, 0)
                    : sizeof(T) == 2 ? std::abs(exact) / 128
                                     : 0));
  });

  const char* path = fg_current_path();
  if (below(2)) fg_select_path("portable");
  CHECK(fg_bop_fused_step(old_words, old_moment, if_int8(old_scales), x, inputs, -1, 0.25, 0.5,
                          seed, 3, threads()) == kOk);
  fg_select_path(path);
  words.for_each([&](int64_t i, int64_t j) { CHECK(words(i, j) == old_words(i, j)); });
  moment.for_each([&](int64_t i, int64_t j) { CHECK(moment(i, j) == old_moment(i, j)); });
}

// Runs of young entries, of one short length or of any. Every number is exact in float32.
void check_young(int64_t size) {
  constexpr int kCohorts = 7;  // More than fit in one pattern.
  float table[kCohorts][4];
  for (int k = 0; k < kCohorts; ++k) {
    table[k][0] = table[k][1] = 1 << k, table[k][2] = k, table[k][3] = k / 8.0;
  }
  const float* terms = table[0];
  std::vector<int32_t> list, cohorts(size);
  const int64_t width = below(4);
  for (int64_t at = 0, count; at + (count = width ? width : size_up_to(1100)) <= size;
       at += count) {
    const int32_t cohort = below(kCohorts);
    if (cohort) list.insert(list.end(), {int32_t(at), int32_t(count), cohort});
    std::fill_n(&cohorts[at], count, cohort);
  }
  list.insert(list.end(), {int32_t(size - 1), 2, 1, int32_t(size), 1, kCohorts});  // To be skipped.
  const int64_t runs[] = {int64_t(list.data()), 4, 2, int64_t(list.size() / 3), 3, 3, 1};
  const Matrix<float> start(1, size, true), mean(1, size, true), ones(1, size, true);
  ones.for_each([&](int64_t, int64_t i) { ones(0, i) = 1; });
  const auto check = [&](auto run, auto expected) {
    const auto values = start.copy();
    CHECK(run(values) == kOk);
    for (int64_t i = 0; i < size; ++i) {
      CHECK(values(0, i) == expected(start(0, i), mean(0, i), table[cohorts[i]], cohorts[i] > 0));
    }
  };
  check(
      [&](FgTensor to) { return fg_copy_young(to, mean, size, runs, terms, kCohorts, threads()); },
      [](float x, float m, const float*, bool young) { return young ? m : x; });
  const int64_t room = std::min(4 * runs[3], size / 16 + runs[3] / 4) + 3;
  const Matrix<int32_t> patterns(room, 7, true), wrong(room, 7, true);
  CHECK(fg_list_patterns(patterns, size, runs, kCohorts) == kOk);
  CHECK(fg_list_patterns(Matrix<int32_t>(1, 7, true), size, runs, kCohorts) == kOutOfMemory);
  for (int swept = 0; swept <= fg_can_step_young(); ++swept) {
    const auto redo = [&](FgTensor to, FgTensor gradient, FgTensor before) {
      return fg_redo_young(to, mean, ones, gradient, before, size,
                           swept ? FgTensor(patterns) : runs, terms, kCohorts, swept, 2, 1, 1,
                           threads());
    };
    check([&](FgTensor to) { return redo(to, nullptr, nullptr); },
          [](float x, float m, const float* t, bool) { return x + m - m / t[0]; });
    check(
        [&](FgTensor to) { return redo(to, ones, mean); },
        [](float x, float m, const float* t, bool) { return x + m - (m + t[2] * (1 + m)) / t[0]; });
  }
  check(
      [&](FgTensor to) {
        return fg_redo_averaged(to, ones.copy(), mean, size, runs, terms, kCohorts, threads());
      },
      [](float x, float m, const float* t, bool young) {
        return young ? x + t[0] * x + t[1] * m : x;
      });
  const float constants[] = {1, 0, 0, 0, 0, 0, 0};
  const auto step = [&](FgTensor to, int rule, FgTensor where) {
    return fg_step_young(to, mean, ones.copy(), ones.copy(), ones.copy(), size, where, terms,
                         kCohorts, rule, constants, size % 8, threads());
  };
  if (fg_can_step_young()) {
    for (int rule = 0; rule < 6; ++rule) {
      CHECK(step(start.copy(), rule, patterns) == kOk);
      CHECK(step(start.copy(), rule, wrong) == kOk);
    }
    check([&](FgTensor to) { return step(to, 3, patterns); },
          [](float x, float m, const float* t, bool) { return x * t[2] + t[0] * m; });
    check([&](FgTensor to) { return step(to, 5, patterns); },
          [](float x, float m, const float* t, bool) { return x + t[0] * m * t[1]; });
  }
  check(
      [&](FgTensor to) {
        return fg_copy_large(reinterpret_cast<uint8_t*>(to[0]),
                             reinterpret_cast<uint8_t*>(&mean(0, 0)), 4 * size, threads());
      },
      [](float, float m, const float*, bool) { return m; });
}

void check_all(int64_t rows, int64_t depth, int64_t length) {
  check_elementwise(rows, length);
  check_layout(rows, length);
  check_products(rows, depth, length);
  check_products(rows, length, depth);
  check_bop<float>(rows, depth, length);
  check_bop<uint16_t>(rows, depth, length);
  check_bop<int8_t>(rows, depth, length);
}

// One row of more than 2**32 bits, of which only the last pages exist.
void check_long_row() {
  constexpr int64_t kBytes = (int64_t{1} << 29) + 64, kLength = 8 * kBytes;
  uint8_t* row = static_cast<uint8_t*>(std::calloc(kBytes, 1));
  const int64_t words[] = {int64_t(row), 1, 1, kBytes, 1};
  const int64_t view[] = {kLength - 203, 1, 2, 2, 100, 101, 1};
  const auto source = words_of(2, 100);
  const auto out = new_words(2, 100);
  CHECK(fg_scatter(words, kLength, view, source) == kOk);
  CHECK(fg_gather(out, words, kLength, view, 1) == kOk);
  CHECK(out.holds(100, [&](int64_t i, int64_t j) { return source.bit(i, j); }));
  for (int64_t j = 0, at = view[0]; j < 100; ++j, ++at) {
    CHECK((row[at / 8] >> at % 8 & 1) == source.bit(0, j));
  }
  std::free(row);
}

// Images of shape (N, C, H, W), as floats and as words. Their sums are exact in float32.
struct Images {
  Images(int64_t n, int64_t c, int64_t h, int64_t w, bool channels_last, int off)
      : memory(1, n * c * h * w, true), bits(n * h * w, (c + 7) / 8, true) {
    const int64_t row = (c + 7) / 8;
    floats = {FgTensor(memory)[0], 4, 4, n, c, h, w, c * h * w, h * w, w, 1};
    if (channels_last) floats[8] = 1, floats[9] = w * c, floats[10] = c;
    words = {FgTensor(bits)[0], 1, 4, n, h, w, row, h * w * row, w * row, row, 1};
    bits.for_each([&](int64_t pixel, int64_t byte) {
      for (int64_t k = 8 * byte; k < std::min(c, 8 * byte + 8); ++k) {
        at(pixel / w / h, k, pixel / w % h, pixel % w) = bits.value(pixel, k, off);
      }
    });
  }

  float& at(int64_t n, int64_t c, int64_t y, int64_t x) const {
    return memory(0, n * floats[7] + c * floats[8] + y * floats[9] + x * floats[10]);
  }

  Images filled(float value) const {
    Images other(floats[3], floats[4], floats[5], floats[6], floats[8] == 1, 0);
    other.memory.for_each([&](int64_t, int64_t i) { other.memory(0, i) = value; });
    return other;
  }

  // Whether kernel(out) writes these floats.
  template <class Kernel>
  bool come_from(Kernel kernel) const {
    const Images out = filled(NAN);
    const float* first = &memory(0, 0);
    return kernel(out.floats.data()) == kOk &&
           std::equal(first, first + floats[3] * floats[7], &out.memory(0, 0));
  }

  Matrix<float> memory;
  Matrix<uint8_t> bits;
  std::vector<int64_t> floats, words;
};

void check_conv(int64_t groups, int64_t in, int64_t out) {
  std::vector<int64_t> shape{1 + below(3), groups, in, out};
  for (int axis = 0; axis < 2; ++axis) {
    shape.insert(shape.end(),
                 {1 + below(9), 1 + below(9), 1 + below(3), 1 + below(3), below(3), 1 + below(3)});
  }
  const int64_t *geometry = shape.data(), *y = geometry + 4, *x = geometry + 10;
  const int off = -below(2), weight_off = -below(2);
  const Images input(shape[0], groups * in, y[0], x[0], below(2), off);
  const Images weight(groups * out, in, y[2], x[2], true, weight_off);
  const Images grad(shape[0], groups * out, y[1], x[1], below(2), -1);
  const Images output = grad.filled(0), by_input = input.filled(0), by_weight = weight.filled(0);
  const int64_t blocks = (groups + 31) / 32, block = y[2] * x[2] * out * in * 32;
  const Matrix<float> lanes(blocks, block, true), sums(blocks, block, true);
  const auto lane = [&](const Matrix<float>& m, int64_t o, int64_t c, int64_t tap) -> float& {
    return m(o / out / 32, ((tap * out + o % out) * in + c) * 32 + o / out % 32);
  };
  const auto for_each_weight = [&](auto body) {
    weight.memory.for_each([&](int64_t, int64_t k) {
      body(k / in / x[2] / y[2], k % in, k / in / x[2] % y[2], k / in % x[2]);
    });
  };
  for_each_weight([&](int64_t o, int64_t c, int64_t i, int64_t j) {
    lane(lanes, o, c, i * x[2] + j) = weight.at(o, c, i, j);
    lane(sums, o, c, i * x[2] + j) = 0;
    for (int64_t pixel = 0; pixel < shape[0] * y[1] * x[1]; ++pixel) {
      const int64_t n = pixel / x[1] / y[1], p = pixel / x[1] % y[1], q = pixel % x[1];
      const int64_t k = o / out * in + c;
      const int64_t u = p * y[3] + i * y[5] - y[4], v = q * x[3] + j * x[5] - x[4];
      if (u < 0 || u >= y[0] || v < 0 || v >= x[0]) continue;
      output.at(n, o, p, q) += input.at(n, k, u, v) * weight.at(o, c, i, j);
      by_input.at(n, k, u, v) += grad.at(n, o, p, q) * weight.at(o, c, i, j);
      by_weight.at(o, c, i, j) += grad.at(n, o, p, q) * input.at(n, k, u, v);
    }
  });

  const FgTensor words = input.words.data(), filters = weight.words.data();
  const FgTensor upstream = grad.floats.data();
  const auto describe = [&](const Matrix<float>& m) {
    return std::vector<int64_t>{FgTensor(m)[0], 4,     6, blocks, 1, 1, 1, 1,
                                block,          block, 0, 0,      0, 0, 1};
  };
  for (int as_floats : {0, 1}) {
    CHECK(output.come_from([&](FgTensor to) {
      return fg_conv_patches(to, words, off, as_floats ? weight.floats.data() : filters, weight_off,
                             as_floats, geometry, threads());
    }));
    CHECK(output.come_from([&](FgTensor to) {
      return fg_conv_narrow(as_floats ? input.floats.data() : words, off, as_floats, to,
                            describe(lanes).data(), 0, geometry, threads());
    }));
  }
  CHECK(output.come_from([&](FgTensor to) {
    return fg_conv_spread(to, input.floats.data(), filters, weight_off, 0, geometry, threads());
  }));
  CHECK(by_input.come_from([&](FgTensor to) {
    return fg_conv_spread(to, upstream, filters, weight_off, 1, geometry, threads());
  }));
  CHECK(by_input.come_from([&](FgTensor to) {
    return fg_conv_narrow(to, 0, 1, upstream, describe(lanes).data(), 1, geometry, threads());
  }));
  CHECK(by_weight.come_from([&](FgTensor to) {
    return fg_conv_weight_grad(to, upstream, words, off, geometry, threads());
  }));
  CHECK(fg_conv_narrow(words, off, 0, upstream, describe(sums).data(), 2, geometry, threads()) ==
        kOk);
  for_each_weight([&](int64_t o, int64_t c, int64_t i, int64_t j) {
    CHECK(lane(sums, o, c, i * x[2] + j) == by_weight.at(o, c, i, j));
  });
}

}  // namespace

int main(int argc, char** argv) {
  CHECK(argc == 3 && (!*argv[2] || !std::strcmp(fg_current_path(), argv[2])));
  for (int index = 0; const char* path = fg_supported_path(index); ++index) {
    CHECK(fg_select_path(path) == kOk);
    for (int round = 0; round < std::atoi(argv[1]); ++round) {
      check_all(size_up_to(40), size_up_to(140), size_up_to(900));
      check_young(size_up_to(round % 8 ? 3000 : 140000));
      check_dense(size_up_to(40), size_up_to(300), size_up_to(70));
      check_conv(1 + below(2), size_up_to(70), size_up_to(40));
      check_conv(size_up_to(70), 1 + below(2), 1 + below(2));
    }
    check_all(261, 9, 130);
    for (int length : {1, 14, 32, 99}) check_elementwise(4200, length);
    // Smaller shifts and convolutions never leave the first thread.
    for (int round = 0; round < 6; ++round) check_layout(4200, 99), check_conv(2, 33, 130);
    check_all(5, 6, 66001);
    check_long_row();
    far_rows = true;
    check_all(17, 33, 150);
    far_rows = false;
    std::printf("%s: ok\n", path);
  }
}
