// The convolution of a packed input: tiles of its patches, still packed, times the filters.
//
// A patch has clear bits in the padding. Signs read those as -1, so each padded tap's weights are
// added back.
#include <array>
#include <optional>

#include "../packed_matmul.h"
#include "images.h"

namespace flexgrad {
namespace {

// Describes a dense matrix of 4-byte items to the matrix kernels.
std::array<int64_t, 7> matrix(const void* data, int64_t rows, int64_t columns) {
  return {reinterpret_cast<int64_t>(data), 4, 2, rows, columns, columns, 1};
}

void check(int status) {
  if (status != kOk) throw std::bad_alloc();
}

class PackedFilters {
 public:
  // Those of a panel product's own tiles.
  static constexpr int64_t kMostPixels = 256, kMostFilters = 256;

  PackedFilters(FgTensor weight, const Geometry& shape, int off)
      : weight_(weight),
        shape_(shape),
        off_(off),
        length_(shape.taps() * shape.in_channels),
        words_(ceil_div(length_, 32)),
        rows_(shape.groups * shape.out_channels * words_) {}

  void prepare(int64_t filter) const {
    write_filter(rows_ + filter * words_, weight_, shape_, filter, {0, shape_.in_channels});
  }

  float tap_sum(int64_t filter, int64_t y, int64_t x) const {
    const int64_t set =
        current_microkernels().popcount(weight_.at(filter, y, x), shape_.in_channels);
    return set + off_ * (shape_.in_channels - set);
  }

  void multiply(float* out, const uint32_t* patches, int64_t pixels, int off, Span filters,
                const CacheLines& to_cache) const {
    const auto rows = [&](const uint32_t* words, int64_t count) {
      return BitMatrix{reinterpret_cast<const uint8_t*>(words), count, 4 * words_};
    };
    multiply_packed(out, rows(patches, pixels), rows(rows_ + filters.first * words_, filters.count),
                    length_, off, off_, to_cache);
  }

 private:
  const BitImages weight_;
  const Geometry& shape_;
  const int off_;
  const int64_t length_, words_;
  const Scratch<uint32_t> rows_;
};

class FloatFilters {
 public:
  // Pixels are the columns that repay each table of sums.
  static constexpr int64_t kMostPixels = 768, kMostFilters = 64;

  FloatFilters(FgTensor weight, const Geometry& shape)
      : rows_(Slices<4>(weight).at<float>(0)),
        shape_(shape),
        length_(shape.taps() * shape.in_channels) {}

  void prepare(int64_t) const {}

  float tap_sum(int64_t filter, int64_t y, int64_t x) const {
    const float* tap = rows_ + filter * length_ + (y * shape_.x.taps + x) * shape_.in_channels;
    return std::accumulate(tap, tap + shape_.in_channels, 0.0);
  }

  void multiply(float* out, const uint32_t* patches, int64_t pixels, int off, Span filters,
                const CacheLines&) const {
    const Scratch<float> turned(filters.count * pixels);
    check(fg_float_matmul(matrix(turned, filters.count, pixels).data(),
                          matrix(rows_ + filters.first * length_, filters.count, length_).data(),
                          matrix(patches, pixels, ceil_div(length_, 32)).data(), off, true, 1));
    transpose(out, filters.count, turned, pixels, filters.count, pixels);
  }

 private:
  const float* rows_;
  const Geometry& shape_;
  const int64_t length_;
};

// Sorts the outputs along an axis by the taps that they lose. Those that lose none are one kind.
struct Kinds {
  explicit Kinds(const Axis& axis) {
    for (int64_t i = 0; i < axis.outputs; ++i) {
      if (i == 0 || axis.meets_padding(i) || axis.meets_padding(i - 1)) examples.push_back(i);
      of.push_back(examples.size() - 1);
    }
  }

  std::vector<int64_t> of, examples;
};

// The weights that each kind of pixel has in the padding, summed for each filter.
class PaddedWeights {
 public:
  template <class Filters>
  PaddedWeights(const Filters& filters, const Geometry& shape, int threads)
      : shape_(shape),
        y_(shape.y),
        x_(shape.x),
        count_(shape.groups * shape.out_channels),
        sums_(y_.examples.size() * x_.examples.size() * count_) {
    const Scratch<float> taps(shape.taps() * count_);
    const double cycles = shape.taps() * (20 + shape.in_channels / 32);
    parallel_for(count_, cycles, threads, [&](int64_t filter) {
      for (int64_t y = 0, tap = 0; y < shape.y.taps; ++y) {
        for (int64_t x = 0; x < shape.x.taps; ++x) {
          taps[tap++ * count_ + filter] = filters.tap_sum(filter, y, x);
        }
      }
    });
    float* sums = sums_.data();
    for (int64_t y : y_.examples) {
      for (int64_t x : x_.examples) {
        Pixel(shape, y * shape.x.outputs + x).for_each_padded_tap(shape, [&](int64_t tap) {
          std::transform(sums, sums + count_, taps + tap * count_, sums, std::plus<>());
        });
        sums += count_;
      }
    }
  }

  void add_to(float* rows, Span pixels, Span filters) const {
    Pixel pixel(shape_, pixels.first);
    for (int64_t i = 0; i < pixels.count; ++i, pixel.advance(shape_), rows += filters.count) {
      if (!pixel.meets_padding(shape_)) continue;
      const int64_t kind = y_.of[pixel.y] * x_.examples.size() + x_.of[pixel.x];
      const float* sums = &sums_[kind * count_ + filters.first];
      std::transform(rows, rows + filters.count, sums, rows, std::plus<>());
    }
  }

 private:
  const Geometry& shape_;
  const Kinds y_, x_;
  const int64_t count_;
  std::vector<float> sums_;
};

template <class Filters>
void convolve(const FloatImages& out, const BitImages& input, int off, const Filters& filters,
              const Geometry& shape, int threads) {
  const int64_t all_filters = shape.groups * shape.out_channels, pixels = shape.output_pixels();
  const int64_t words = ceil_div(shape.taps() * shape.in_channels, 32);
  parallel_for(all_filters, 10 * shape.taps() + words, threads,
               [&](int64_t filter) { filters.prepare(filter); });
  std::optional<PaddedWeights> padded;
  if (off && (shape.y.is_padded() || shape.x.is_padded())) padded.emplace(filters, shape, threads);

  // A float product's rounding follows its number of pixels, so threads split only the filters.
  const int64_t height = block_size(pixels, 4, Filters::kMostPixels, 1);
  const int64_t tiles = ceil_div(pixels, height) * shape.groups;
  threads = threads_for(1.0 * pixels * (all_filters + 64) * (1 + words / 8.0), threads);
  const int64_t width = block_size(shape.out_channels, 64, Filters::kMostFilters,
                                   threads > 1 ? ceil_div(2 * threads, tiles) : 1);
  const int64_t across = ceil_div(shape.out_channels, width);
  share_tasks(tiles * across, threads, [&](Tasks& tasks) {
    const Scratch<uint32_t> patches(height * words);
    const Scratch<float> sums(height * width);
    CacheLines targets;
    int64_t tile_in_patches = -1;
    tasks.for_each([&](int64_t task) {
      const int64_t tile = task / across, group = tile % shape.groups;
      const int64_t top = tile / shape.groups * height, left = task % across * width;
      const Span rows{top, lesser(height, pixels - top)};
      const Span columns{group * shape.out_channels + left,
                         lesser(width, shape.out_channels - left)};
      const Span channels{group * shape.in_channels, shape.in_channels};
      if (tile != tile_in_patches) write_patches(patches, words, input, shape, rows, channels);
      tile_in_patches = tile;
      out.list_cache_lines(targets, rows, columns);
      filters.multiply(sums, patches, rows.count, off, columns, targets);
      if (padded) padded->add_to(sums, rows, columns);
      out.write(sums, columns.count, rows, columns);
    });
  });
}

}  // namespace
}  // namespace flexgrad

using namespace flexgrad;

int fg_conv_patches(FgTensor out, FgTensor words, int off, FgTensor weight, int weight_off,
                    int weight_is_float, const int64_t* geometry, int threads) {
  return guarded([&] {
    const Geometry shape(geometry);
    prefer_huge_pages(Layout(out));
    const auto run = [&](const auto& filters) {
      convolve(FloatImages(out), BitImages(words), off, filters, shape, threads);
    };
    if (weight_is_float) {
      run(FloatFilters(weight, shape));
    } else {
      run(PackedFilters(weight, shape, weight_off));
    }
  });
}
