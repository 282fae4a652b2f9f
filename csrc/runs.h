// Where a parameter's young entries are in memory, and the numbers that depend on their age.
#pragma once

#include "tensor.h"

namespace flexgrad {

using Quad [[gnu::vector_size(16)]] = float;

struct Run {
  int32_t start, count, cohort;
};

// Nothing here is trusted: a loop skips the runs that do not fit.
struct Runs {
  Runs(int64_t size, FgTensor runs, const float* terms, int64_t cohorts)
      : size(size), terms(terms), cohorts(cohorts) {
    if (Layout(runs).size(-2) == 0) return;
    first = Rows(runs).at<Run>(0);
    last = first + Rows(runs).count();
  }

  bool knows(Run run) const { return static_cast<uint64_t>(run.cohort) < cohorts; }
  bool fits(Run run) const {
    return knows(run) && run.start >= 0 && int64_t{run.start} + run.count <= size;
  }
  // Cohort 0 is the old entries.
  const float* terms_of(int64_t cohort) const { return terms + 4 * cohort; }

  const Run *first = nullptr, *last = nullptr;
  int64_t size;
  const float* terms;
  uint64_t cohorts;
};

inline float* floats_of(FgTensor tensor) { return tensor ? Rows(tensor).at<float>(0) : nullptr; }

}  // namespace flexgrad
