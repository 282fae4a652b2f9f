#include "parallel.h"

#include <pthread.h>

#include <exception>

namespace flexgrad {

#ifdef _OPENMP
namespace {

// A forked child inherits OpenMP's pool without its threads, and would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int watching = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void run_on_threads(int threads, const std::function<void()>& worker) {
  if (forked) return worker();
  std::exception_ptr failure;
  std::atomic<bool> failed{false};
#pragma omp parallel num_threads(threads)
  try {
    worker();
  } catch (...) {
    if (!failed.exchange(true)) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}
#else
void run_on_threads(int, const std::function<void()>& worker) { worker(); }
#endif

}  // namespace flexgrad
