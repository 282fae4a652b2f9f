// Whole optimizer steps, in one pass over memory, in which each entry has its own cohort's terms.
//
// Each rule rounds where torch's CPU kernels do, so that old entries get the same bits.
// src/flexgrad/resize/single_pass.py checks that against the installed torch before it uses one.
#include "parallel.h"
#include "runs.h"

#ifdef __x86_64__
#define WITH_FMA [[gnu::target("avx2,fma")]]
#else
#define WITH_FMA
#endif

namespace flexgrad {
namespace {

constexpr int kTile = 256;          // Entries whose terms are laid out together.
constexpr int kLine = 16;           // Entries in a cache line.
constexpr int64_t kSpan = 1 << 15;  // Entries in a thread's task.

struct Operands {
  float* values;
  const float* gradient;
  float* states[3];
  float sign, decay, constants[5];

  [[gnu::always_inline]] float slope(int64_t i) const {
    const float plain = sign * gradient[i], decayed = __builtin_fmaf(values[i], decay, plain);
    return decay != 0 ? decayed : plain;
  }
};

// The terms are minus the step size, and the root of the second bias correction.
template <bool Amsgrad>
struct Adam : Operands {
  static constexpr int kStates = 2 + Amsgrad, kTerms = 2;

  template <bool Tail>
  [[gnu::always_inline]] void step(int64_t i, float rate, float debiasing, float) const {
    const auto [kept, weight, beta2, gain, eps] = constants;
    const float g = slope(i), mean = states[0][i], last = states[1][i];
    const float first = __builtin_fmaf(weight < 0.5f ? weight : weight - 1, g - mean,
                                       weight < 0.5f ? mean : g);
    float second = Tail ? __builtin_fmaf(last, beta2, gain * g * g)
                        : __builtin_fmaf(gain * g, g, last * beta2);
    states[0][i] = first;
    states[1][i] = second;
    if (Amsgrad) states[2][i] = second = second < states[2][i] ? states[2][i] : second;
    values[i] = values[i] * kept + rate * first / (__builtin_sqrtf(second) / debiasing + eps);
  }
};

// The term is the rate.
struct Adagrad : Operands {
  static constexpr int kStates = 1, kTerms = 1;

  template <bool Tail>
  [[gnu::always_inline]] void step(int64_t i, float rate, float, float) const {
    const float g = slope(i), sum = states[0][i] = __builtin_fmaf(g, g, states[0][i]);
    values[i] -= rate * g / (__builtin_sqrtf(sum) + constants[0]);
  }
};

// The terms are minus eta, mu and, unless `Foreach`, the share of the value that is kept.
template <bool Foreach>
struct Asgd : Operands {
  static constexpr int kStates = 1, kTerms = 3 - Foreach;

  template <bool Tail>
  [[gnu::always_inline]] void step(int64_t i, float rate, float mu, float kept) const {
    const float g = slope(i), old = values[i], average = states[0][i];
    const float value = Foreach ? __builtin_fmaf(__builtin_fmaf(old, constants[0], g), rate, old)
                                : __builtin_fmaf(g, rate, old * kept);
    const float moved = Foreach ? __builtin_fmaf(value - average, mu, average)
                                : average + (value - average) * mu;
    values[i] = value;
    states[0][i] = !Foreach && mu == 1 ? value : moved;
  }
};

// Each term for every entry of a tile.
template <int Terms>
struct Tile {
  alignas(64) float terms[Terms][kTile + kLine];
  bool has_young = true;

  float term(int k, int64_t i) const { return k < Terms ? terms[k % Terms][i] : 0; }

  // Covers the entries from `begin` to `end`, and returns the first run that reaches past them.
  [[gnu::always_inline]] const Run* fill(const Runs& runs, const Run* run, int64_t begin,
                                         int64_t end) {
    float old[Terms];
    std::copy_n(runs.terms_of(0), Terms, old);
    for (int k = 0; k < Terms && has_young; ++k) std::fill_n(terms[k], kTile, old[k]);
    has_young = run < runs.last && run->start < end;
    for (; run < runs.last && run->start < end; ++run) {
      const int64_t stop = int64_t{run->start} + run->count;
      const int64_t from = std::max<int64_t>(run->start, begin) - begin;
      const int64_t to = lesser(stop, end) - begin;
      if (from < to && runs.knows(*run)) {
        // Whole vectors spare the short runs a branch. The last puts back what they overran.
        Quad own[Terms];
        for (int k = 0; k < Terms; ++k) own[k] = runs.terms_of(run->cohort)[k] - Quad{};
        for (int64_t i = from; i < to; i += 4) {
          for (int k = 0; k < Terms; ++k) store(terms[k] + i, own[k]);
        }
        for (int k = 0; k < Terms; ++k) store(terms[k] + to, old[k] - Quad{});
      }
      if (stop > end) break;
    }
    return run;
  }
};

template <bool Tail, class Rule>
WITH_FMA void step_span(const Rule& shared, const Runs& all, int64_t begin, int64_t end) {
  const Rule rule = shared;
  const Runs runs = all;
  const auto ends_before = [&](Run run) { return int64_t{run.start} + run.count <= begin; };
  const Run* run = std::partition_point(runs.first, runs.last, ends_before);
  Tile<Rule::kTerms> tile;
  for (; begin < end; begin += kTile) {
    const int64_t count = lesser(kTile, end - begin), whole = count / kLine * kLine;
    run = tile.fill(runs, run, begin, begin + count);
    for (int64_t line = 0; line < whole; line += kLine) {
      // Memory stays busy while the next tile is filled.
      const int64_t ahead = lesser(begin + line + kTile, runs.size - 1);
      __builtin_prefetch(rule.values + ahead);
      __builtin_prefetch(rule.gradient + ahead);
      for (int k = 0; k < Rule::kStates; ++k) __builtin_prefetch(rule.states[k] + ahead);
#pragma omp simd
      for (int lane = 0; lane < kLine; ++lane) {
        const int64_t i = line + lane;
        rule.template step<Tail>(begin + i, tile.term(0, i), tile.term(1, i), tile.term(2, i));
      }
    }
    for (int64_t i = whole; i < count; ++i) {
      rule.template step<Tail>(begin + i, tile.term(0, i), tile.term(1, i), tile.term(2, i));
    }
  }
}

template <class Rule>
void step_all(const Rule& rule, const Runs& runs, int64_t tail, int threads) {
  const int64_t body = runs.size - tail;
  parallel_for(ceil_div(body, kSpan), 2.0 * lesser(body, kSpan), threads, [&](int64_t task) {
    step_span<false>(rule, runs, task * kSpan, lesser(body, (task + 1) * kSpan));
  });
  step_span<true>(rule, runs, body, runs.size);
}

}  // namespace
}  // namespace flexgrad

using namespace flexgrad;

int fg_can_step_young() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return 1;
#endif
}

int fg_step_young(FgTensor values, FgTensor gradient, FgTensor first, FgTensor second,
                  FgTensor third, int64_t size, FgTensor runs_, const float* terms, int64_t cohorts,
                  int rule, const float* constants, int64_t tail, int threads) {
  return guarded([&] {
    Operands operands{floats_of(values),
                      floats_of(gradient),
                      {floats_of(first), floats_of(second), floats_of(third)},
                      constants[0],
                      constants[1]};
    std::copy_n(constants + 2, 5, operands.constants);
    const Runs runs(size, runs_, terms, cohorts);
    switch (rule) {
      case 0: return step_all(Adam<false>{operands}, runs, tail, threads);
      case 1: return step_all(Adam<true>{operands}, runs, tail, threads);
      case 2: return step_all(Adagrad{operands}, runs, tail, threads);
      case 3: return step_all(Asgd<false>{operands}, runs, tail, threads);
      case 4: return step_all(Asgd<true>{operands}, runs, tail, threads);
    }
  });
}
