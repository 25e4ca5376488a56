#include "support/fork_barrier.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace isobit {
namespace {

// A compiler may itself fork, on a worker thread that a barrier is waiting for.
constexpr std::chrono::seconds kLongestWait{60};

std::mutex forking;
std::atomic<int> barriers = 0;
thread_local int own_barriers = 0;

void before_fork() {
  forking.lock();
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (barriers > own_barriers && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void in_parent() { forking.unlock(); }

void in_child() {
  barriers = own_barriers;
  forking.unlock();
}

[[gnu::constructor]] void watch_forks() { pthread_atfork(before_fork, in_parent, in_child); }

}  // namespace

ForkBarrier::ForkBarrier() {
  // A fork that has begun is waiting for this thread's outer barrier, if it has one.
  std::unique_lock lock(forking, std::defer_lock);
  if (own_barriers == 0) lock.lock();
  ++barriers;
  ++own_barriers;
}

ForkBarrier::~ForkBarrier() {
  --own_barriers;
  --barriers;
}

}  // namespace isobit
