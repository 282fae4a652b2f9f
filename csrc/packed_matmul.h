#pragma once

#include "tensor.h"

namespace flexgrad {

using CacheLines = std::vector<const void*>;

// The products of the rows of a and b, on one thread. Where the path can, it fetches `to_cache`
// meanwhile, so that the caller's next writes do not wait for memory.
void multiply_packed(float* out, BitMatrix a, BitMatrix b, int64_t length, int a_off, int b_off,
                     const CacheLines& to_cache);

}  // namespace flexgrad
