#include "float_matmul.h"

#include "parallel.h"

namespace flexgrad {
namespace {

// Long sums are made of subtotals of this many passes, which keeps the rounding error down.
constexpr int64_t kPassesPerSubtotal = 160;
constexpr int64_t kFewestColumnsForLargeTables = 192;

}  // namespace

FloatProduct::FloatProduct(FloatMatrix x, BitMatrix bits, int64_t columns, float off,
                           bool transposed, int threads)
    : x_(x),
      columns_(columns),
      passes_(ceil_div(x.depth, kPassBits)),
      off_(off),
      selectors_(passes_ * columns) {
  if (transposed) {
    copy_rows(bits, threads);
  } else {
    copy_columns(bits, threads);
  }
}

double FloatProduct::cycles(int64_t rows, int64_t depth, int64_t columns) {
  return 7.0 * ceil_div(rows, kLanes) * (1 + ceil_div(depth, kPassBits)) * (columns + 64);
}

int64_t FloatProduct::scratch_size(int64_t columns) const {
  return columns * kLanes * (passes_ > kPassesPerSubtotal ? 2 : 1);
}

void FloatProduct::copy_rows(BitMatrix bits, int threads) {
  constexpr int64_t kPerLine = 16;
  parallel_for(ceil_div(columns_, kPerLine), 2 * kPerLine * passes_, threads, [&](int64_t line) {
    const int64_t left = line * kPerLine, count = lesser(kPerLine, columns_ - left);
    for (int64_t pass = 0; pass < passes_; ++pass) {
      const int64_t at = pass * kPassBits, depth = lesser(kPassBits, x_.depth - at);
      uint32_t* to = selectors_ + pass * columns_ + left;
      const uint8_t* from = bits.data + left * bits.stride;
      for (int64_t i = 0; i < count; ++i) to[i] = load_bits(from + i * bits.stride, at, depth);
    }
  });
}

void FloatProduct::copy_columns(BitMatrix bits, int threads) {
  parallel_for(passes_, 1000 + 3 * columns_, threads, [&](int64_t pass) {
    const int64_t top = pass * kPassBits, depth = lesser(kPassBits, x_.depth - top);
    for (int64_t left = 0; left < columns_; left += BitBlock::kColumns) {
      const int64_t count = lesser(BitBlock::kColumns, columns_ - left);
      BitBlock block;
      for (int64_t i = 0; i < depth; ++i) {
        const uint8_t* from = bits.data + (top + i) * bits.stride + left / 8;
        copy_padded<BitBlock::kColumns / 8>(block.row(i), from, count);
      }
      block.transpose();
      uint32_t* to = selectors_ + pass * columns_ + left;
      for (int64_t i = 0; i < count; ++i) to[i] = block.column(i);
    }
  });
}

// Fills floats[kPassBits][kLanes], with zeros beyond the edges of x.
void FloatProduct::load_floats(float* floats, int64_t top, int64_t pass) const {
  const int64_t at = pass * kPassBits;
  const int64_t rows = lesser(kLanes, x_.rows - top), depth = lesser(kPassBits, x_.depth - at);
  const uint8_t* from = x_.data + top * x_.row_stride + at * x_.depth_stride;
  if (rows < kLanes || depth < kPassBits) std::fill_n(floats, kPassBits * kLanes, 0.0f);
  if (x_.depth_stride == sizeof(float)) {
    micro_.transpose(reinterpret_cast<uint8_t*>(floats), kLanes * sizeof(float), from,
                     x_.row_stride, rows, depth);
    return;
  }
  for (int64_t k = 0; k < depth; ++k, from += x_.depth_stride, floats += kLanes) {
    if (x_.row_stride == sizeof(float) && rows == kLanes) {
      std::memcpy(floats, from, kLanes * sizeof(float));
    } else {
      for (int64_t i = 0; i < rows; ++i) floats[i] = load<float>(from + i * x_.row_stride);
    }
  }
}

void FloatProduct::tile(float* out, int64_t out_stride, int64_t top, int64_t left, int64_t width,
                        float* scratch) const {
  const auto add_pass =
      columns_ < kFewestColumnsForLargeTables ? micro_.small_table_pass : micro_.large_table_pass;
  width = lesser(width, columns_ - left);
  const int64_t size = width * kLanes;
  alignas(64) float floats[kPassBits * kLanes];
  for (int64_t first = 0; first < passes_; first += kPassesPerSubtotal) {
    float* sums = first ? scratch + size : scratch;
    for (int64_t pass = first; pass < lesser(passes_, first + kPassesPerSubtotal); ++pass) {
      load_floats(floats, top, pass);
      add_pass({floats, selectors_ + pass * columns_ + left, sums, width, off_, pass == first});
    }
    if (first) std::transform(scratch, scratch + size, sums, scratch, std::plus<>());
  }
  micro_.transpose(reinterpret_cast<uint8_t*>(out), out_stride * sizeof(float),
                   reinterpret_cast<uint8_t*>(scratch), kLanes * sizeof(float), width,
                   lesser(kLanes, x_.rows - top));
}

}  // namespace flexgrad

using namespace flexgrad;

int fg_float_matmul(FgTensor out_, FgTensor x_, FgTensor words_, int off, int transposed,
                    int threads) {
  return guarded([&] {
    const Matrices out(out_), x(x_), words(words_);
    const int64_t rows = out.size(-2), columns = out.size(-1), bands = ceil_div(rows, kLanes);
    const double cycles = FloatProduct::cycles(rows, x.size(-1), columns);
    for_each_matrix(out.count(), cycles, threads, [&](int64_t i, int its_threads) {
      const FloatProduct product({x, i}, bit_matrix(words, i), columns, off, transposed,
                                 its_threads);
      const int64_t width =
          block_size(columns, 16, FloatProduct::kMostColumns, ceil_div(its_threads, bands));
      share_tasks(bands * ceil_div(columns, width), its_threads, [&](Tasks& tasks) {
        const Scratch<float> scratch(product.scratch_size(width));
        for (int64_t task; tasks.take(task);) {
          const int64_t top = task % bands * kLanes, left = task / bands * width;
          product.tile(out.at<float>(i) + top * columns + left, columns, top, left, width, scratch);
        }
      });
    });
  });
}
