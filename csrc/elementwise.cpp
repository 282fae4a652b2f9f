// Packing, unpacking, scaling and counting.
#include <optional>

#include "parallel.h"
#include "tensor.h"

using namespace flexgrad;

int fg_pack(FgTensor out_, FgTensor x_, int threads) {
  return guarded([&] {
    const Rows out(out_), x(x_);
    const auto pack = current_microkernels().pack_bools;
    for_each_span(x.count(), x.size(-1), 0.2, threads, [&](int64_t row, int64_t at, int64_t count) {
      pack(out.at<uint32_t>(row) + at / 32, x.at(row) + at, count);
    });
  });
}

int fg_pack_signs(FgTensor out_, FgTensor window_, FgTensor x_, int64_t one, int64_t infinity,
                  int threads) {
  return guarded([&] {
    const Rows out(out_), x(x_);
    std::optional<Rows> window;
    if (window_) window.emplace(window_);
    const auto pack = current_microkernels().pack_signs[x.item / 2];
    for_each_span(x.count(), x.size(-1), 0.4, threads, [&](int64_t row, int64_t at, int64_t count) {
      pack(out.at<uint32_t>(row) + at / 32, window ? window->at<uint32_t>(row) + at / 32 : nullptr,
           x.at(row) + at * x.item, count, one, infinity);
    });
  });
}

int fg_unpack(FgTensor out_, FgTensor words_, int64_t off, int64_t on, int threads) {
  return guarded([&] {
    const Rows out(out_), words(words_);
    prefer_huge_pages(out);
    const auto unpack = current_microkernels().unpack[out.item / 2];
    const int64_t length = out.size(-1);
    for_each_span(out.count(), length, 0.3, threads, [&](int64_t row, int64_t at, int64_t count) {
      unpack(out.at(row) + at * out.item, words.at(row) + at / 8, count, off, on);
    });
  });
}

int fg_scale(FgTensor out_, FgTensor x_, FgTensor words_, double off, double on, int threads) {
  return guarded([&] {
    const Rows out(out_), x(x_), words(words_);
    prefer_huge_pages(out);
    const auto scale = current_microkernels().scale;
    const int64_t length = out.size(-1), step = x.stride(-1);
    for_each_span(out.count(), length, 0.4, threads, [&](int64_t row, int64_t at, int64_t count) {
      scale(out.at(row) + at * out.item, x.at(row) + at * step, step == 0, words.at(row) + at / 8,
            count, off, on);
    });
  });
}

int fg_popcount(FgTensor out_, FgTensor words_, int64_t length, int threads) {
  return guarded([&] {
    const Slices<0> out(out_);
    const Rows words(words_);
    const auto popcount = current_microkernels().popcount;
    parallel_for(words.count(), 20 + length / 100, threads,
                 [&](int64_t row) { *out.at<int64_t>(row) = popcount(words.at(row), length); });
  });
}
