// Chooses the instruction set at run time.
#include <atomic>
#include <cstring>
#include <vector>

#include "flexgrad.h"
#include "microkernels.h"

namespace flexgrad {
namespace {

std::vector<const Microkernels*> find_supported() {
  std::vector<const Microkernels*> paths;
#if defined(__x86_64__)
  // These are the features that CMakeLists.txt enables. The checks cover the OS's support too.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
                    __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("popcnt");
#ifdef FLEXGRAD_EMULATE_AVX512
  const bool avx512 = true;
#else
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
  if (avx2 && avx512) paths.push_back(&kAvx512);
  if (avx2) paths.push_back(&kAvx2);
#elif defined(__aarch64__)
  paths.push_back(&kNeon);
#endif
  paths.push_back(&kPortable);
  return paths;
}

const std::vector<const Microkernels*> supported = find_supported();
std::atomic<const Microkernels*> current{supported.front()};

}  // namespace

const Microkernels& current_microkernels() { return *current; }

}  // namespace flexgrad

using namespace flexgrad;

const char* fg_supported_path(int index) {
  return static_cast<size_t>(index) < supported.size() ? supported[index]->name : nullptr;
}

const char* fg_current_path() { return current_microkernels().name; }

int fg_select_path(const char* name) {
  for (const Microkernels* path : supported) {
    if (std::strcmp(path->name, name) == 0) {
      current = path;
      return kOk;
    }
  }
  return kUnsupportedPath;
}
