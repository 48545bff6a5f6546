#pragma once

#include <algorithm>
#include <functional>

#include "core/tensor.h"

// Compiles a hot loop for several instruction sets, of which the loader picks one.
#ifdef __x86_64__
#define DK_VECTORIZED __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define DK_VECTORIZED
#endif

namespace dk {

// Calls body(begin, end) on runs of `grain` items. The runs do not depend on the thread count, so neither do results.
void parallel_for(const dk_thread_pool& pool, int64_t count, int64_t grain,
                  const std::function<void(int64_t, int64_t)>& body);

// A grain that makes a task worth its dispatch.
inline int64_t grain_for(int64_t work_per_item) {
  return std::max<int64_t>(1, (1 << 16) / std::max<int64_t>(work_per_item, 1));
}

}  // namespace dk
