// Compiling takes locks, ours and LLVM's, that the child of a fork could never release.
#pragma once

namespace isobit {

// While one lives, fork() in any other thread waits.
class ForkBarrier {
 public:
  ForkBarrier();
  ForkBarrier(const ForkBarrier&) = delete;
  ~ForkBarrier();
};

}  // namespace isobit
