#pragma once

#include <cstddef>
#include <functional>

namespace tempra {

/// The cores that this process may use, by its affinity and its cgroup's quota.
int available_cores();

/// Calls `work(i)` for each i below `count`, on up to `threads` threads of its own. Meanwhile the
/// calling thread is given the number done, ten times a second or more. The first exception from
/// either stops the rest, and is thrown once all threads have ended.
void run_in_parallel(size_t count, int threads, const std::function<void(size_t)>& work,
                     const std::function<void(size_t done)>& report = {});

}  // namespace tempra
