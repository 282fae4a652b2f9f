// Young entries by cache line, which lets a sweep pick each entry's terms without a branch.
#pragma once

#include <algorithm>

#include "bits.h"
#include "runs.h"

namespace flexgrad {

constexpr int kLine = 16;  // Entries in a cache line.

// Which lanes of a line belong to which young cohort. Patterns of the same line add up, and hold
// until the line of the next one.
struct Pattern {
  static constexpr int kSlots = 4;

  int32_t line;
  uint16_t lanes[kSlots];
  uint32_t cohorts[kSlots];
};

// There is at least one pattern. Wrong ones give wrong terms, but never reach outside `terms`.
struct Patterns {
  Patterns(FgTensor patterns, const float* terms, int64_t cohorts)
      : first(Rows(patterns).at<Pattern>(0)),
        last(first + Rows(patterns).count()),
        terms(terms),
        youngest(cohorts - 1) {}

  const float* terms_of(uint32_t cohort) const { return terms + 4 * lesser(cohort, youngest); }

  // The first of the patterns that hold at a line.
  const Pattern* at(int64_t line) const {
    const auto has_begun = [&](const Pattern& pattern) { return pattern.line <= line; };
    const Pattern* found = std::partition_point(first + 1, last, has_begun) - 1;
    while (found > first && found[-1].line == found->line) --found;
    return found;
  }

  uint32_t cohort_of(int64_t entry) const {
    const Pattern* const start = at(entry / kLine);
    for (const Pattern* own = start; own < last && own->line == start->line; ++own) {
      for (int slot = 0; slot < Pattern::kSlots; ++slot) {
        if (own->lanes[slot] >> entry % kLine & 1) return own->cohorts[slot];
      }
    }
    return 0;
  }

  const Pattern *first, *last;
  const float* terms;
  int64_t youngest;
};

}  // namespace flexgrad
