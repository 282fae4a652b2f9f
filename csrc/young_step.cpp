// Whole optimizer steps, in one pass over memory, in which each entry has its own cohort's terms.
//
// Each rule rounds where torch's CPU kernels do, so that old entries get the same bits.
// src/flexgrad/resize/single_pass.py checks that against the installed torch before it uses one.
#include "sweep.h"

namespace flexgrad {
namespace {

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
  static constexpr int kTerms = 2;

  template <bool Tail>
  [[gnu::always_inline]] void step(int64_t i, float rate, float debiasing, float) const {
    const auto [kept, weight, beta2, gain, eps] = constants;
    const float g = slope(i), mean = states[0][i], last = states[1][i];
    const float first =
        __builtin_fmaf(weight < 0.5f ? weight : weight - 1, g - mean, weight < 0.5f ? mean : g);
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
  static constexpr int kTerms = 1;

  template <bool Tail>
  [[gnu::always_inline]] void step(int64_t i, float rate, float, float) const {
    const float g = slope(i), sum = states[0][i] = __builtin_fmaf(g, g, states[0][i]);
    values[i] -= rate * g / (__builtin_sqrtf(sum) + constants[0]);
  }
};

// The terms are minus eta, mu and, unless `Foreach`, the share of the value that is kept.
template <bool Foreach>
struct Asgd : Operands {
  static constexpr int kTerms = 3 - Foreach;

  template <bool Tail>
  [[gnu::always_inline]] void step(int64_t i, float rate, float mu, float kept) const {
    const float g = slope(i), old = values[i], average = states[0][i];
    const float value = Foreach ? __builtin_fmaf(__builtin_fmaf(old, constants[0], g), rate, old)
                                : __builtin_fmaf(g, rate, old * kept);
    const float moved =
        Foreach ? __builtin_fmaf(value - average, mu, average) : average + (value - average) * mu;
    values[i] = value;
    states[0][i] = !Foreach && mu == 1 ? value : moved;
  }
};

// The last move of an unfused step, whose `gradient` is the numerator and whose state is the
// spread. The terms are the rate, and what the spread is divided by.
struct Quotient : Operands {
  static constexpr int kTerms = 2;

  template <bool Tail>
  [[gnu::always_inline]] void step(int64_t i, float rate, float debiasing, float) const {
    values[i] += rate * gradient[i] / (states[0][i] / debiasing + constants[0]);
  }
};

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
                  FgTensor third, int64_t size, FgTensor patterns, const float* terms,
                  int64_t cohorts, int rule, const float* constants, int64_t tail, int threads) {
  return guarded([&] {
    Operands operands{floats_of(values),
                      floats_of(gradient),
                      {floats_of(first), floats_of(second), floats_of(third)},
                      constants[0],
                      constants[1],
                      {}};
    std::copy_n(constants + 2, 5, operands.constants);
    const auto step = [&](auto kind) {
      sweep(kind, {patterns, terms, cohorts}, size, tail, threads);
    };
    switch (rule) {
      case 0: return step(Adam<false>{operands});
      case 1: return step(Adam<true>{operands});
      case 2: return step(Adagrad{operands});
      case 3: return step(Asgd<false>{operands});
      case 4: return step(Asgd<true>{operands});
      case 5: return step(Quotient{operands});
    }
  });
}
