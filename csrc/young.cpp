// Redoes the last Adam-like step for runs of entries that are younger than their parameter.
#include <cmath>

#include "parallel.h"
#include "tensor.h"

namespace flexgrad {
namespace {

constexpr int kAhead = 8;  // Runs between a prefetch and its use.

struct Run {
  int32_t start, count, cohort;
};

struct Terms {
  float scale, shift;
};

struct Correction {
  float* values;
  const float *mean, *second;
  int64_t size;
  Terms taken;
  float lr;

  template <bool Root>
  float at(int64_t i, Terms due) const {
    const float spread = Root ? std::sqrt(second[i]) : second[i];
    return lr * (mean[i] / (taken.scale * spread + taken.shift) -
                 mean[i] / (due.scale * spread + due.shift));
  }

  void prefetch(Run run) const {
    // Hardware takes over in a long run, and finds short ones that lie close together.
    if (run.count < 8) return;
    const int64_t end = lesser(size, run.start + lesser(run.count, 128));
    for (int64_t i = std::max(run.start, 0); i < end; i += 16) {
      __builtin_prefetch(values + i, 1);
      __builtin_prefetch(mean + i);
      __builtin_prefetch(second + i);
    }
  }

  // Runs are often a few entries long, so the tail is computed as a whole vector too.
  template <bool Root>
  void apply(int64_t i, int64_t end, Terms due) const {
    constexpr int kWidth = 4;
    const int64_t whole = i + (end - i) / 16 * 16;
#pragma omp simd
    for (int64_t k = i; k < whole; ++k) values[k] += at<Root>(k, due);
    i = std::max(i, whole);
    for (; i < end && i + kWidth <= size; i += kWidth) {
      float change[kWidth];
#pragma GCC unroll 1
      for (int lane = 0; lane < kWidth; ++lane) change[lane] = at<Root>(i + lane, due);
      if (i + kWidth <= end) {
        for (int lane = 0; lane < kWidth; ++lane) values[i + lane] += change[lane];
      } else {
        for (int lane = 0; i + lane < end; ++lane) values[i + lane] += change[lane];
      }
    }
    for (; i < end; ++i) values[i] += at<Root>(i, due);
  }
};

}  // namespace
}  // namespace flexgrad

using namespace flexgrad;

int fg_redo_young(FgTensor values_, FgTensor mean, FgTensor second, FgTensor runs_, FgTensor terms_,
                  double lr, int root, int threads) {
  return guarded([&] {
    const Rows values(values_), run_rows(runs_), term_rows(terms_);
    const Run* const runs = run_rows.at<Run>(0);
    const Terms* const terms = term_rows.at<Terms>(0);
    const int64_t count = run_rows.count(), cohorts = term_rows.count();
    const Correction shared{values.at<float>(0), Rows(mean).at<float>(0), Rows(second).at<float>(0),
                            values.size(-1),     terms[0],                static_cast<float>(lr)};
    const int64_t batch = ceil_div(count, 4 * threads);
    const double cycles = 10.0 * batch + 3.0 * batch * runs[count / 2].count;
    parallel_for(ceil_div(count, batch), cycles, threads, [&](int64_t task) {
      const Correction correction = shared;
      for (int64_t r = task * batch, last = lesser(count, r + batch); r < last; ++r) {
        if (r + kAhead < last) correction.prefetch(runs[r + kAhead]);
        const Run run = runs[r];
        const int64_t end = int64_t{run.start} + run.count;
        if (run.start < 0 || end > correction.size) continue;
        if (run.cohort < 0 || run.cohort >= cohorts) continue;
        if (root) {
          correction.apply<true>(run.start, end, terms[run.cohort]);
        } else {
          correction.apply<false>(run.start, end, terms[run.cohort]);
        }
      }
    });
  });
}
