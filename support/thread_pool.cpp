#include "support/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "support/arithmetic.h"
#include "support/environment.h"
#include "support/ieee_arithmetic.h"
#include "support/per_process.h"

namespace isobit {
namespace {

constexpr int kMaxThreads = 256;
// More ranges than threads, so that one slow core doesn't hold up the loop.
constexpr int kRangesPerThread = 8;

struct Loop {
  int64_t count;
  int64_t step;
  FunctionRef<void(int64_t, int64_t)> body;
  std::atomic<int64_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr error;
  int helpers = 0;  // Workers inside drain(). The pool's mutex guards it.

  void drain() {
    const IeeeArithmetic ieee;
    try {
      for (int64_t first = next.fetch_add(step); first < count; first = next.fetch_add(step)) {
        body(first, std::min(count, first + step));
      }
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) error = std::current_exception();
    }
  }
};

class Pool {
 public:
  Pool() {
    try {
      for (int i = 1; i < thread_count(); ++i) std::thread([this] { work(); }).detach();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer workers will do.
    }
  }

  void run(Loop& loop) {
    std::unique_lock lock(mutex_);
    open_.push_back(&loop);
    lock.unlock();
    opened_.notify_all();
    loop.drain();
    lock.lock();
    std::erase(open_, &loop);
    left_.wait(lock, [&] { return loop.helpers == 0; });
  }

 private:
  [[noreturn]] void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      opened_.wait(lock, [&] { return !open_.empty(); });
      Loop& loop = *open_.back();
      ++loop.helpers;
      lock.unlock();
      loop.drain();
      lock.lock();
      std::erase(open_, &loop);
      if (--loop.helpers == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_;
  std::condition_variable left_;
  std::vector<Loop*> open_;
};

void run(Loop loop) {
  if (loop.count <= loop.step || thread_count() == 1) {
    loop.drain();
  } else {
    per_process<Pool>().run(loop);
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

int thread_count() {
  static const int count = static_cast<int>(std::clamp<int64_t>(
      integer_variable("ISOBIT_THREADS").value_or(usable_cores()), 1, kMaxThreads));
  return count;
}

void parallel_for(int64_t count, int64_t grain, FunctionRef<void(int64_t, int64_t)> body) {
  const int64_t even_share = ceil_div(count, thread_count() * kRangesPerThread);
  run({count, std::max({grain, even_share, int64_t{1}}), body});
}

void parallel_for(int64_t count, FunctionRef<void(int64_t)> body) {
  const auto one = [&](int64_t index, int64_t /*last*/) { body(index); };
  run({count, 1, one});
}

}  // namespace isobit
