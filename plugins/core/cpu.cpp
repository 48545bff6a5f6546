#include "core/cpu.h"

#include <exception>
#include <mutex>

namespace dk {

void parallel_for(const dk_thread_pool& pool, int64_t count, int64_t grain,
                  const std::function<void(int64_t, int64_t)>& body) {
  std::exception_ptr failure;
  std::once_flag failed;
  auto task = [&](size_t index) {
    try {
      body(index * grain, std::min<int64_t>((index + 1) * grain, count));
    } catch (...) {  // an exception must not cross the pool's threads
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  };
  const size_t tasks = ceil_div(count, grain);
  if (pool.parallel_for) {
    pool.parallel_for(
        pool.pool, tasks, [](void* state, size_t index) { (*static_cast<decltype(task)*>(state))(index); }, &task);
  } else if (tasks > 1 && pool.threads > 1) {
#pragma omp parallel for schedule(guided) num_threads(pool.threads)
    for (size_t index = 0; index < tasks; ++index) task(index);
  } else {
    for (size_t index = 0; index < tasks; ++index) task(index);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace dk
