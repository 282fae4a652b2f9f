// Redoes an optimizer's last step for runs of entries that are younger than their parameter.
#include <cmath>

#include "parallel.h"
#include "tensor.h"

namespace flexgrad {
namespace {

constexpr int kAhead = 8;  // Runs between a prefetch and its use.

struct Run {
  int32_t start, count, cohort;
};

// Adam and its kin. With `Sloped`, the gradient joins the mean.
template <bool Root, bool Sloped>
struct Rescaling {
  struct Terms {
    float scale, shift, gain;
  };

  float* values;
  const float *mean, *second, *gradient;
  Terms taken;
  float lr;

  float move(int64_t i, float spread, Terms terms) const {
    const float top = Sloped ? mean[i] + terms.gain * gradient[i] : mean[i];
    return top / (terms.scale * spread + terms.shift);
  }

  float at(int64_t i, Terms due) const {
    const float spread = Root ? std::sqrt(second[i]) : second[i];
    return lr * (move(i, spread, taken) - move(i, spread, due));
  }

  void prefetch(int64_t i) const {
    __builtin_prefetch(values + i, 1);
    __builtin_prefetch(mean + i);
    __builtin_prefetch(second + i);
    if (Sloped) __builtin_prefetch(gradient + i);
  }

  // Runs are often a few entries long, so the tail is computed as a whole vector too.
  void apply(int64_t i, int64_t end, int64_t size, Terms due) const {
    constexpr int kWidth = 4;
    if (end - i >= 16) {
      const int64_t whole = i + (end - i) / 16 * 16;
#pragma omp simd
      for (int64_t k = i; k < whole; ++k) values[k] += at(k, due);
      i = whole;
    }
    for (; i < end && i + kWidth <= size; i += kWidth) {
      float change[kWidth];
#pragma GCC unroll 1
      for (int lane = 0; lane < kWidth; ++lane) change[lane] = at(i + lane, due);
      if (i + kWidth <= end) {
        for (int lane = 0; lane < kWidth; ++lane) values[i + lane] += change[lane];
      } else {
        values[i] += change[0];
        if (i + 1 < end) values[i + 1] += change[1];
        if (i + 2 < end) values[i + 2] += change[2];
      }
    }
    for (; i < end; ++i) values[i] += at(i, due);
  }
};

// ASGD.
struct Averaging {
  struct Terms {
    float of_value, of_gradient, of_average, mu;
  };

  float *values, *average;
  const float* gradient;
  Terms taken;

  void prefetch(int64_t i) const {
    __builtin_prefetch(values + i, 1);
    __builtin_prefetch(average + i, 1);
    __builtin_prefetch(gradient + i);
  }

  void redo(int64_t i, Terms due) const {
    const float value = values[i] + (due.of_value * values[i] + due.of_gradient * gradient[i]);
    average[i] = due.of_average * (average[i] - taken.mu * values[i]) + due.mu * value;
    values[i] = value;
  }

  void apply(int64_t i, int64_t end, int64_t, Terms due) const {
    if (end - i < 8) {
      for (; i < end; ++i) redo(i, due);
      return;
    }
#pragma omp simd
    for (int64_t k = i; k < end; ++k) redo(k, due);
  }
};

float* memory(FgTensor tensor) { return Rows(tensor).at<float>(0); }

template <class Rule>
void redo_runs(Rule shared, int64_t size, FgTensor runs_, const float* table, int64_t cohorts,
               int threads) {
  const Rows run_rows(runs_);
  const Run* const runs = run_rows.at<Run>(0);
  const auto* const terms = reinterpret_cast<const typename Rule::Terms*>(table);
  shared.taken = terms[0];
  const int64_t count = run_rows.count(), batch = ceil_div(count, 4 * threads);
  const double cycles = 10.0 * batch + 3.0 * batch * runs[count / 2].count;
  parallel_for(ceil_div(count, batch), cycles, threads, [=](int64_t task) {
    const Rule rule = shared;
    for (int64_t r = task * batch, last = lesser(count, r + batch); r < last; ++r) {
      const Run ahead = runs[lesser(r + kAhead, last - 1)];
      // Hardware takes over in a long run, and finds short ones that lie close together.
      const int64_t reach = ahead.count < 8 ? 0 : lesser(ahead.count, 128);
      const int64_t stop = lesser(size, ahead.start + reach);
      for (int64_t i = std::max(ahead.start, 0); i < stop; i += 16) rule.prefetch(i);
      const Run run = runs[r];
      const int64_t end = int64_t{run.start} + run.count;
      if (run.start < 0 || end > size || run.cohort < 0 || run.cohort >= cohorts) continue;
      rule.apply(run.start, end, size, terms[run.cohort]);
    }
  });
}

}  // namespace
}  // namespace flexgrad

using namespace flexgrad;

int fg_redo_young(FgTensor values, FgTensor mean, FgTensor second, FgTensor gradient, int64_t size,
                  FgTensor runs, const float* terms, int64_t cohorts, double lr, int root,
                  int sloped, int threads) {
  return guarded([&] {
    const auto redo = [&](auto kind) {
      const decltype(kind) rule{memory(values),   memory(mean), memory(second),
                                memory(gradient), {},           static_cast<float>(lr)};
      redo_runs(rule, size, runs, terms, cohorts, threads);
    };
    if (sloped) {
      root ? redo(Rescaling<true, true>{}) : redo(Rescaling<false, true>{});
    } else {
      root ? redo(Rescaling<true, false>{}) : redo(Rescaling<false, false>{});
    }
  });
}

int fg_redo_averaged(FgTensor values, FgTensor average, FgTensor gradient, int64_t size,
                     FgTensor runs, const float* terms, int64_t cohorts, int threads) {
  return guarded([&] {
    const Averaging rule{memory(values), memory(average), memory(gradient), {}};
    redo_runs(rule, size, runs, terms, cohorts, threads);
  });
}
