// What the emulated hardware keeps for each thread, wave and block.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "codegen/emulation.h"

namespace isobit::emulator {

struct Thread;
struct Block;

using Waiters = std::vector<Thread*>;

// A barrier of threads. One that has exited counts as arrived.
struct Gate {
  int expected = 0;
  Waiters waiters;
};

// An mbarrier.
struct PhaseBarrier {
  int arrivals = 0;  // Of each phase.
  int missing = 0;
  int bytes = 0;  // Expected and not yet copied. Negative if the copy came first.
  int parity = 0;
  Waiters waiters;
};

// Asynchronous operations that end in order, and are waited for in committed groups.
template <typename Operation>
class Groups {
 public:
  void start(Operation operation) { operations_.push_back(std::move(operation)); }
  void commit() { commits_.push_back(started()); }

  size_t started() const { return ended_ + operations_.size(); }
  bool idle() const { return operations_.empty(); }

  // How many operations lie in all the groups but the newest `pending`.
  size_t due(size_t pending) const {
    return commits_.size() > pending ? commits_[commits_.size() - 1 - pending] : 0;
  }

  // Calls `end` on those of the first `count` operations that are still in flight.
  template <typename End>
  void end_first(size_t count, End end) {
    auto next = operations_.begin();
    for (; ended_ < count; ++ended_) end(*next++);
    operations_.erase(operations_.begin(), next);
  }

 private:
  std::vector<Operation> operations_;
  std::vector<size_t> commits_;
  size_t ended_ = 0;
};

struct Copy {
  std::byte* to;
  int size;
  std::array<std::byte, 16> data;
};

// A wgmma, as one wave sees it.
struct Multiply {
  const float* accumulator;  // Lane 0's registers.
  uint64_t a, b;             // Descriptors.
  std::vector<uint16_t> a_read, b_read;
  bool transposes_b = false;
  std::vector<const unsigned*> a_registers;  // For each lane, if there is no descriptor.
};

// The registers that wgmmas in flight add to. Meanwhile the threads hold poison.
struct Accumulator {
  std::vector<float*> registers;  // For each lane.
  std::vector<float> values;
  int multiplies = 0;
};

struct Wave {
  uint32_t priority = 0;
  // The instruction that `waiters` have reached, and each lane's operands.
  std::string_view instruction;
  std::vector<void*> operands;
  Waiters waiters;

  int registers = 0;  // Of all its threads, once setmaxnreg has set them.
  bool fenced = false;
  Groups<Multiply> multiplies;
  std::map<const float*, Accumulator> accumulators;
  uint64_t multiply_history = 0;  // A hash, which all the waves of a warpgroup must share.
};

struct Thread {
  codegen::EmulatedThread self;
  Block* block = nullptr;
  Wave* wave = nullptr;
  int lane = 0;
  void* context = nullptr;
  std::string_view waiting_for;
  bool waited_for_predecessor = false;
  Groups<Copy> copies;
};

struct Block {
  int64_t index = 0;
  std::span<std::byte> shared;
  std::vector<Thread> threads;
  std::vector<Wave> waves;
  Gate gate;
  std::map<int64_t, Gate> team_gates;
  std::map<size_t, PhaseBarrier> barriers;  // By offset in shared memory.

  bool exited() const { return gate.expected == 0; }
};

}  // namespace isobit::emulator
