// A thread's own array, which lies in shared memory where registers are short.
#pragma once

#include "scalar.cuh"

template <typename Item, int kCount, int kThreads, bool kIsShared>
class Stash {
 public:
  static constexpr int kBytes = kIsShared ? kCount * kThreads * sizeof(Item) : 0;

  DEVICE explicit Stash(void* room) : shared_(static_cast<Item*>(room) + thread_index()) {}

  DEVICE Item& operator[](int i) {
    if constexpr (kIsShared) {
      return shared_[i * kThreads];
    } else {
      return own_[i];
    }
  }

 private:
  Item* shared_;
  Item own_[kIsShared ? 1 : kCount];
};
