// Takes a rule through a span of entries, each with the terms of its own cohort.
//
// A rule has kTerms terms, and step<Tail>(entry, term, term, term) and prefetch(entry).
#pragma once

#include "parallel.h"
#include "runs.h"

namespace flexgrad {

constexpr int kLine = 16;  // Entries in a cache line.

// Each term for every entry of a tile.
template <int Terms>
class Tile {
 public:
  static constexpr int kSize = 512;

  const float* of(int k) const { return terms_[k % Terms]; }

  // Covers the entries from `begin` to `end`, and returns the first run that reaches past them.
  [[gnu::always_inline]] const Run* fill(const Runs& runs, const Run* run, int64_t begin,
                                         int64_t end) {
    const bool has_young = run < runs.last && run->start < end;
    const bool within_run = has_young && runs.fits(*run) && run->start <= begin && stop(*run) > end;
    const int64_t cohort = within_run ? run->cohort : 0;
    for (int k = 0; k < Terms && only_cohort_ != cohort; ++k)
      std::fill_n(terms_[k], kSize, runs.terms_of(cohort)[k]);
    only_cohort_ = has_young && !within_run ? -1 : cohort;
    for (; !within_run && run < runs.last; ++run) {
      switch (run->count) {
        case 1: run = set_short<1>(runs, run, begin, end); break;
        case 2: run = set_short<2>(runs, run, begin, end); break;
        case 3: run = set_short<3>(runs, run, begin, end); break;
      }
      if (run == runs.last || run->start >= end) break;
      if (!runs.fits(*run)) continue;
      const int64_t from = std::max<int64_t>(run->start, begin) - begin,
                    to = lesser(stop(*run), end) - begin;
      if (from < to) {
        // Whole vectors spare the short runs a branch. The last puts back what they overran.
        for (int64_t i = from; i < to; i += 4) set<4>(i, runs.terms_of(run->cohort));
        set<4>(to, runs.terms_of(0));
      }
      if (stop(*run) > end) break;
    }
    return run;
  }

 private:
  static int64_t stop(Run run) { return int64_t{run.start} + run.count; }

  template <int Count>
  [[gnu::always_inline]] void set(int64_t at, const float* own) {
    for (int k = 0; k < Terms; ++k) {
      using Halves [[gnu::vector_size(16)]] = double;
      const Quad term = own[k] - Quad{};
      if (Count == 4) store(terms_[k] + at, term);
      if (Count / 2 == 1) store(terms_[k] + at, Halves(term)[0]);
      if (Count % 2) terms_[k][at + Count - 1] = term[0];
    }
  }

  // Shuffled narrow rows are many runs of one short length.
  template <int Count>
  [[gnu::always_inline]] const Run* set_short(const Runs& runs, const Run* run, int64_t begin,
                                              int64_t end) {
    const uint64_t limit = std::max<int64_t>(end - begin - Count + 1, 0);
#pragma GCC unroll 4
    for (; run < runs.last; ++run) {
      const uint64_t at = run->start - begin;
      if (at >= limit || run->count != Count || !runs.knows(*run)) break;
      set<Count>(at, runs.terms_of(run->cohort));
    }
    return run;
  }

  alignas(64) float terms_[Terms][kSize + kLine];
  int64_t only_cohort_ = -1;
};

template <bool Tail, class Rule>
[[gnu::always_inline]] inline void sweep_tiles(const Rule& shared, const Runs& all, int64_t begin,
                                               int64_t end) {
  constexpr int kSize = Tile<Rule::kTerms>::kSize;
  const Rule rule = shared;
  const Runs runs = all;
  const auto ends_before = [&](Run run) { return int64_t{run.start} + run.count <= begin; };
  const Run* run = std::partition_point(runs.first, runs.last, ends_before);
  // The next tile is filled while the divisions of this one are under way.
  Tile<Rule::kTerms> tiles[2];
  for (int64_t at = begin - kSize, turn = 0; at < end; at += kSize, turn ^= 1) {
    if (at + kSize < end)
      run = tiles[turn].fill(runs, run, at + kSize, lesser(at + 2 * kSize, end));
    if (at < begin) continue;
    const float *a = tiles[turn ^ 1].of(0), *b = tiles[turn ^ 1].of(1), *c = tiles[turn ^ 1].of(2);
    const int64_t count = lesser(kSize, end - at), ahead = at + 2 * kSize <= runs.size ? kSize : 0;
    int64_t i = 0;
    for (; i + kLine <= count; i += kLine) {
      rule.prefetch(at + i + ahead);
#pragma omp simd
      for (int lane = 0; lane < kLine; ++lane) {
        rule.template step<Tail>(at + i + lane, a[i + lane], b[i + lane], c[i + lane]);
      }
    }
    for (; i < count; ++i) rule.template step<Tail>(at + i, a[i], b[i], c[i]);
  }
}

#ifdef __x86_64__
// The divisions make long chains, of which wider vectors keep more under way.
template <class Rule>
[[gnu::target("avx512f,avx512vl,avx512dq,fma")]] void sweep_wide(const Rule& rule, const Runs& runs,
                                                                 int64_t begin, int64_t end) {
  sweep_tiles<false>(rule, runs, begin, end);
}

template <bool Tail, class Rule>
[[gnu::target("avx2,fma")]] void sweep_span(const Rule& rule, const Runs& runs, int64_t begin,
                                            int64_t end) {
  // The path may be an emulated one.
  const bool is_wide =
      current_microkernels().vector_bytes == 64 && __builtin_cpu_supports("avx512dq");
  if (!Tail && is_wide) return sweep_wide(rule, runs, begin, end);
  sweep_tiles<Tail>(rule, runs, begin, end);
}
#else
template <bool Tail, class Rule>
void sweep_span(const Rule& rule, const Runs& runs, int64_t begin, int64_t end) {
  sweep_tiles<Tail>(rule, runs, begin, end);
}
#endif

// Covers the first `count` entries, on threads. On x86 it needs AVX2 and FMA.
template <class Rule>
void sweep(const Rule& rule, const Runs& runs, int64_t count, int threads) {
  constexpr int64_t kSpan = 1 << 15;
  parallel_for(ceil_div(count, kSpan), 2.0 * lesser(count, kSpan), threads, [&](int64_t task) {
    sweep_span<false>(rule, runs, task * kSpan, lesser(count, (task + 1) * kSpan));
  });
}

}  // namespace flexgrad
