#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/tensor.h"

// Compiles a hot loop for several instruction sets, of which the loader picks one.
#if defined(__x86_64__) && __GNUC__ >= 12
#define DK_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__)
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

struct alignas(64) CacheLine {
  static constexpr int64_t kFloats = 16;
  float values[kFloats];
};

// Uninitialised floats, in `count` parts that each start a cache line. Copies share them.
class FloatBuffer {
 public:
  FloatBuffer() = default;
  explicit FloatBuffer(int64_t size, int64_t count = 1)
      : pitch_(ceil_div(size, CacheLine::kFloats)), lines_(new CacheLine[pitch_ * count]) {}

  explicit operator bool() const { return bool(lines_); }
  int64_t pitch() const { return pitch_ * CacheLine::kFloats; }
  float* part(int64_t index = 0) const { return reinterpret_cast<float*>(lines_.get() + index * pitch_); }

 private:
  int64_t pitch_ = 0;
  std::shared_ptr<CacheLine[]> lines_;
};

}  // namespace dk

struct dk_constants {
  explicit dk_constants(uint32_t inputs) : inputs_(inputs) {}

  bool has(int input) const { return inputs_ >> input & 1; }

  // What `lay_out` made of a constant input. `key` is all that it depends on, apart from the input's values.
  dk::FloatBuffer laid_out(int input, std::vector<int64_t> key, const std::function<dk::FloatBuffer()>& lay_out) {
    const std::lock_guard lock(mutex_);
    Kept& kept = kept_[input];
    if (kept.key != key) kept = {lay_out(), std::move(key)};
    return kept.buffer;
  }

 private:
  struct Kept {
    dk::FloatBuffer buffer;
    std::vector<int64_t> key;
  };

  const uint32_t inputs_;
  std::mutex mutex_;
  Kept kept_[DK_MAX_INPUTS];
};
