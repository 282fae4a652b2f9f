// Redoes an optimizer's last step for runs of entries that are younger than their parameter.
#include "sweep.h"

namespace flexgrad {
namespace {

constexpr int kAhead = 8;  // Runs between a prefetch and its use.

// The four numbers of each lane's cohort.
template <class Lanes>
struct TermsOf {
  Lanes a, b, c, d;
};
using Terms = TermsOf<Quad>;

inline Terms in_all_lanes(const float* terms) {
  return {terms[0] - Quad{}, terms[1] - Quad{}, terms[2] - Quad{}, terms[3] - Quad{}};
}

inline float square_roots(float x) { return __builtin_sqrtf(x); }

inline Quad square_roots(Quad x) {
  Quad roots;
#pragma GCC unroll 1
  for (int lane = 0; lane < 4; ++lane) roots[lane] = __builtin_sqrtf(x[lane]);
  return roots;
}

// Four neighbours are read, and the first `Count` are written.
template <int Count>
struct Adjacent {
  int64_t at;

  Quad read(const float* from) const { return load<Quad>(from + at); }

  void write(float* to, Quad values) const {
    using Halves [[gnu::vector_size(16)]] = double;
    if (Count == 4) return store(to + at, values);
    store(to + at, Halves(values)[0]);
    if (Count == 3) to[at + 2] = values[2];
  }
};

// Any four entries, which may repeat.
struct Apart {
  int64_t at[4];

  Quad read(const float* from) const {
    return Quad{from[at[0]], from[at[1]], from[at[2]], from[at[3]]};
  }

  void write(float* to, Quad values) const {
    for (int lane = 0; lane < 4; ++lane) to[at[lane]] = values[lane];
  }
};

// One entry of a sweep, which the compiler vectorises.
struct Single {
  int64_t at;

  float read(const float* from) const { return from[at]; }
};

// Adam and its kin, whose terms are scale, shift and gain.
template <bool Root, bool Mean, bool Sloped, bool Decayed>
struct Rescaling {
  static constexpr int kTerms = 2 + Sloped;

  float* values;
  const float *mean, *second, *gradient, *before;
  float lr, decay;
  TermsOf<float> old;

  [[gnu::always_inline]] void prefetch(int64_t i) const {
    __builtin_prefetch(values + i, 1);
    __builtin_prefetch(second + i);
    if (Mean) __builtin_prefetch(mean + i);
    if (Sloped) __builtin_prefetch(gradient + i);
  }

  template <class Lanes, class T>
  [[gnu::always_inline]] T redone(Lanes lanes, const TermsOf<T>& taken,
                                  const TermsOf<T>& due) const {
    const T spread = Root ? square_roots(lanes.read(second)) : lanes.read(second);
    const T top = Mean ? lanes.read(mean) : T{};
    T slope = Sloped ? lanes.read(gradient) : T{};
    if (Decayed) slope += decay * lanes.read(before);
    const auto move = [&](const TermsOf<T>& terms) {
      return (Sloped ? top + terms.c * slope : top) / (terms.a * spread + terms.b);
    };
    return lanes.read(values) + lr * (move(taken) - move(due));
  }

  template <class Lanes>
  [[gnu::always_inline]] void redo(Lanes lanes, const Terms& taken, const Terms& due) const {
    lanes.write(values, redone(lanes, taken, due));
  }

  // A sweep meets old entries too, which must keep their bits whatever their state holds.
  template <bool Tail>
  [[gnu::always_inline]] void step(int64_t i, float a, float b, float c) const {
    const uint32_t kept = -uint32_t((a == old.a) & (b == old.b) & (!Sloped | (c == old.c)));
    const float value = redone(Single{i}, old, {a, b, c, 0});
    store(values + i, (load<uint32_t>(values + i) & kept) | (load<uint32_t>(&value) & ~kept));
  }
};

// ASGD, whose terms weigh the value, the gradient, the average, and the new value in the average.
struct Averaging {
  float *values, *average;
  const float* gradient;

  void prefetch(int64_t i) const {
    __builtin_prefetch(values + i, 1);
    __builtin_prefetch(average + i, 1);
    __builtin_prefetch(gradient + i);
  }

  template <class Lanes>
  [[gnu::always_inline]] void redo(Lanes lanes, const Terms& taken, const Terms& due) const {
    const Quad old = lanes.read(values), value = old + (due.a * old + due.b * lanes.read(gradient));
    lanes.write(average, due.c * (lanes.read(average) - taken.d * old) + due.d * value);
    lanes.write(values, value);
  }
};

struct Copying {
  float* to;
  const float* from;

  void prefetch(int64_t i) const { __builtin_prefetch(from + i); }

  template <class Lanes>
  [[gnu::always_inline]] void redo(Lanes lanes, const Terms&, const Terms&) const {
    lanes.write(to, lanes.read(from));
  }
};

// Shuffled narrow rows are many runs of one short length, so each such length has a tight loop.
// It returns the first run that it leaves.
template <int Count, class Rule>
[[gnu::noinline]] const Run* redo_short(const Rule rule, const Runs runs, const Run* run) {
  const Terms taken = in_all_lanes(runs.terms_of(0));
  const uint64_t limit = std::max<int64_t>(runs.size - 3, 0);
  const auto suits = [&](int i) {
    return run[i].count == Count && runs.knows(run[i]) && uint64_t(run[i].start) < limit;
  };
  if constexpr (Count == 1) {
    for (; runs.last - run >= 4 && suits(0) && suits(1) && suits(2) && suits(3); run += 4) {
      const auto term = [&](int k) {
        const auto of = [&](int i) { return runs.terms_of(run[i].cohort)[k]; };
        return Quad{of(0), of(1), of(2), of(3)};
      };
      const Apart lanes{{run[0].start, run[1].start, run[2].start, run[3].start}};
      rule.redo(lanes, taken, {term(0), term(1), term(2), term(3)});
    }
  } else {
    for (; run < runs.last && suits(0); ++run) {
      rule.redo(Adjacent<Count>{run->start}, taken, in_all_lanes(runs.terms_of(run->cohort)));
    }
  }
  return run;
}

template <class Rule>
void redo_runs(const Rule rule, const Runs runs) {
  const Terms taken = in_all_lanes(runs.terms_of(0));
  for (const Run* run = runs.first; run < runs.last; ++run) {
    switch (run->count) {
      case 1: run = redo_short<1>(rule, runs, run); break;
      case 2: run = redo_short<2>(rule, runs, run); break;
      case 3: run = redo_short<3>(rule, runs, run); break;
    }
    if (run == runs.last) return;
    if (!runs.fits(*run)) continue;
    // Hardware takes over in a long run, and finds short ones that lie close together.
    if (run->count >= 8 && runs.last - run > kAhead && runs.fits(run[kAhead])) {
      const Run ahead = run[kAhead];
      for (int i = 0; i < lesser(ahead.count, 128); i += 16) rule.prefetch(ahead.start + i);
    }
    const Terms due = in_all_lanes(runs.terms_of(run->cohort));
    int64_t at = run->start;
    const int64_t end = at + run->count;
    for (; at + 4 <= end; at += 4) rule.redo(Adjacent<4>{at}, taken, due);
    if (at < end) rule.redo(Apart{{at, lesser(at + 1, end - 1), end - 1, end - 1}}, taken, due);
  }
}

template <class Rule>
void redo_on_threads(const Rule& rule, const Runs& all, int threads) {
  const int64_t count = all.last - all.first, batch = ceil_div(count, 4 * threads);
  if (count == 0) return;
  const double cycles = 10.0 * batch + 3.0 * batch * all.first[count / 2].count;
  parallel_for(ceil_div(count, batch), cycles, threads, [&](int64_t task) {
    Runs some = all;
    some.first += task * batch;
    some.last = all.first + lesser(count, (task + 1) * batch);
    redo_runs(rule, some);
  });
}

}  // namespace
}  // namespace flexgrad

using namespace flexgrad;

int fg_redo_young(FgTensor values, FgTensor mean, FgTensor second, FgTensor gradient,
                  FgTensor before, int64_t size, FgTensor places, const float* terms,
                  int64_t cohorts, int swept, double lr, double decay, int root, int threads) {
  return guarded([&] {
    const auto redo = [&](auto kind) {
      const decltype(kind) rule{
          floats_of(values), floats_of(mean), floats_of(second), floats_of(gradient),
          floats_of(before), float(lr),       float(decay),      load<TermsOf<float>>(terms)};
      if (swept) {
        sweep(rule, {places, terms, cohorts}, size, 0, threads);
      } else {
        redo_on_threads(rule, {size, places, terms, cohorts}, threads);
      }
    };
    if (mean && !gradient) {  // Adam, and Adamax.
      root ? redo(Rescaling<true, true, false, false>{})
           : redo(Rescaling<false, true, false, false>{});
    } else if (mean) {  // NAdam.
      before ? redo(Rescaling<true, true, true, true>{})
             : redo(Rescaling<true, true, true, false>{});
    } else if (gradient) {  // Adagrad.
      before ? redo(Rescaling<true, false, true, true>{})
             : redo(Rescaling<true, false, true, false>{});
    }
  });
}

int fg_redo_averaged(FgTensor values, FgTensor average, FgTensor gradient, int64_t size,
                     FgTensor runs, const float* terms, int64_t cohorts, int threads) {
  return guarded([&] {
    const Averaging rule{floats_of(values), floats_of(average), floats_of(gradient)};
    redo_on_threads(rule, {size, runs, terms, cohorts}, threads);
  });
}

int fg_copy_young(FgTensor out, FgTensor values, int64_t size, FgTensor runs, const float* terms,
                  int64_t cohorts, int threads) {
  return guarded([&] {
    const Copying rule{floats_of(out), floats_of(values)};
    redo_on_threads(rule, {size, runs, terms, cohorts}, threads);
  });
}
