// State that a forked child must not inherit: threads, and locks that another thread may hold.
#pragma once

#include <pthread.h>

#include <atomic>
#include <thread>

namespace isobit {

// The process's one T, made on first use, and made anew in the child of a fork. It is never
// destroyed, because other threads may still use it while the process exits.
template <typename T>
T& per_process() {
  static std::atomic<T*> instance = nullptr;
  static std::atomic_flag making;
  if (T* made = instance.load(std::memory_order_acquire)) return *made;

  [[maybe_unused]] static const int forget_in_child = pthread_atfork(nullptr, nullptr, [] {
    instance = nullptr;
    making.clear();
  });
  while (making.test_and_set()) std::this_thread::yield();
  struct Release {
    ~Release() { making.clear(); }
  } const release;
  if (!instance) instance = new T;
  return *instance;
}

}  // namespace isobit
