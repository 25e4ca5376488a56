// Runs the blocks of one cluster, a fiber for each thread, and decides what happens next.
//
// Each wave has a random priority that changes now and then, and the best ready one runs. So a wave
// gets as far ahead of the others as the kernel's own synchronisation lets it.
#pragma once

#include <fmt/core.h>

#include <functional>
#include <queue>
#include <random>
#include <string>

#include "codegen/emulation.h"
#include "runtime/devices/device.h"
#include "tests/emulator/predecessor.h"
#include "tests/emulator/state.h"

namespace isobit::emulator {

// What the clusters of one launch share.
struct Grid {
  const Target& target;
  MatrixUnit unit;
  const runtime::Launch& launch;
  codegen::EmulatedFunction function;
  std::span<const std::span<std::byte>> shared;  // For each block of a cluster.
  Predecessor& predecessor;
  std::mt19937& random;
  bool waited_for_predecessor = false;
};

class Cluster {
 public:
  Cluster(Grid& grid, int64_t first_block);

  // Throws ErrorKind::Environment after a fault or a deadlock.
  void run();

  // The rest is for the instructions, which run inside run().
  static Cluster& current();
  Grid& grid() { return grid_; }
  Thread& thread() { return *running_; }
  std::span<Block> blocks() { return blocks_; }

  void yield();
  void wait(Waiters& waiters, std::string_view waiting_for);
  void wake(Waiters& waiters);
  void pass(Gate& gate, std::string_view name);
  void cluster_barrier() { pass(gate_, "the cluster barrier"); }
  void wait_for_predecessor();
  // Work outside any thread, such as a copy. It mostly happens only when no thread can run.
  void defer(std::function<void()> event) { events_.push_back(std::move(event)); }
  [[noreturn]] void fault(std::string_view what);

  // An instruction that a whole wave executes together. `execute` runs once, when all the lanes
  // have reached it, and gets each one's operands.
  template <typename Operands, typename Execute>
  void converge(std::string_view instruction, Operands& own, Execute execute) {
    Wave& wave = *thread().wave;
    if (!join_wave(instruction, &own)) return;
    execute([&](int lane) -> Operands& { return *static_cast<Operands*>(wave.operands[lane]); });
    wake(wave.waiters);
    yield();
  }

 private:
  friend struct Fiber;

  void create_block(Block& block, int rank);
  void make_ready(Thread& thread);
  void suspend();
  void run_thread();
  void leave(Gate& gate);
  bool join_wave(std::string_view instruction, void* operands);
  bool advance();
  void fire_event();
  std::string describe_deadlock() const;

  Grid& grid_;
  std::vector<Block> blocks_;
  Gate gate_;
  std::priority_queue<std::pair<uint64_t, Thread*>> ready_;
  std::vector<std::function<void()>> events_;
  Waiters predecessor_waiters_;
  bool predecessor_ended_ = false;
  Thread* running_ = nullptr;
  void* scheduler_ = nullptr;
  std::string fault_;
};

template <typename... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) Cluster::current().fault(fmt::vformat(format, fmt::make_format_args(args...)));
}

// Where [pointer, pointer + bytes) starts in the running block's shared memory. It must lie inside.
size_t shared_offset(const void* pointer, size_t bytes, size_t alignment);

}  // namespace isobit::emulator
