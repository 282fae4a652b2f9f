// Chooses the instruction set at run time.
#include <atomic>
#include <cstring>
#include <vector>

#include "flexgrad.h"
#include "microkernels.h"

namespace flexgrad {
namespace {

struct Path {
  const char* name;
  const Microkernels& micro;
};

std::vector<Path> find_supported() {
  std::vector<Path> paths;
#if defined(__x86_64__)
  // These are the features that CMakeLists.txt enables. The checks cover the OS's support too.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
                    __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("popcnt");
#ifdef FLEXGRAD_EMULATE_AVX512
  const bool avx512 = true, counts_bits = true;
#else
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool counts_bits =
      __builtin_cpu_supports("avx512vpopcntdq") && __builtin_cpu_supports("avx512bitalg");
#endif
  if (avx2 && avx512) paths.push_back({"avx512", counts_bits ? kAvx512 : kAvx512Bw});
  // So that a newer CPU can test what an older one runs.
  if (avx2 && avx512 && counts_bits) paths.push_back({"avx512bw", kAvx512Bw});
  if (avx2) paths.push_back({"avx2", kAvx2});
#elif defined(__aarch64__)
  paths.push_back({"neon", kNeon});
#endif
  paths.push_back({"portable", kPortable});
  return paths;
}

const std::vector<Path> supported = find_supported();
std::atomic<const Path*> current{&supported.front()};

}  // namespace

const Microkernels& current_microkernels() { return current.load()->micro; }

}  // namespace flexgrad

using namespace flexgrad;

const char* fg_supported_path(int index) {
  return static_cast<size_t>(index) < supported.size() ? supported[index].name : nullptr;
}

const char* fg_current_path() { return current.load()->name; }

int fg_select_path(const char* name) {
  for (const Path& path : supported) {
    if (std::strcmp(path.name, name) == 0) {
      current = &path;
      return kOk;
    }
  }
  return kUnsupportedPath;
}
