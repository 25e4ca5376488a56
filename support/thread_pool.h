// Loops spread over the process's worker threads. They may nest, run from several threads at once,
// and run in the child of a fork.
#pragma once

#include <cstdint>

#include "support/function_ref.h"

namespace isobit {

// The cores that this process may use, or ISOBIT_THREADS.
int thread_count();

// Calls body(first, last) on disjoint ranges that cover [0, count), each at least `grain` long but
// for the last. The calling thread takes part. Each call sees IEEE arithmetic (round to nearest,
// subnormals kept), whatever the caller has set. After an exception no more ranges start, and the
// first one is rethrown.
void parallel_for(int64_t count, int64_t grain, FunctionRef<void(int64_t, int64_t)> body);

// The same, one index at a time: for few and slow tasks, such as compilations.
void parallel_for(int64_t count, FunctionRef<void(int64_t)> body);

}  // namespace isobit
