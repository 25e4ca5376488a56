#include "tests/emulator/cluster.h"

#include <boost/context/detail/fcontext.hpp>
#include <utility>

#include "support/arithmetic.h"
#include "support/error.h"
#include "tests/emulator/calls.h"
#include "tests/emulator/memory.h"

namespace isobit::emulator {
namespace {

// Boost's fiber class unwinds an unfinished stack, which generated code has no tables for. These
// are the primitives under it, and a stack that has faulted is just abandoned.
namespace context = boost::context::detail;

constexpr size_t kStackBytes = 256 << 10;
constexpr uint32_t kReorderOdds = 512;
constexpr uint32_t kEarlyEventOdds = 4096;

thread_local Cluster* current_cluster = nullptr;

std::span<std::byte> stack(size_t index) {
  thread_local std::vector<GuardedMemory> stacks;
  while (stacks.size() <= index) stacks.emplace_back(kStackBytes, 16);
  // Tops at one page offset would all compete for the same cache sets.
  return stacks[index].bytes().first(kStackBytes - index % 16 * 256);
}

void barrier(const codegen::EmulatedThread* /*self*/) { emulate_block_barrier(); }

uint32_t shuffle_xor(const codegen::EmulatedThread* /*self*/, uint32_t value, uint32_t mask) {
  return emulate_shuffle(value, Cluster::current().thread().lane ^ mask);
}

}  // namespace

struct Fiber {
  static void start(context::transfer_t from) {
    current_cluster->scheduler_ = from.fctx;
    current_cluster->run_thread();
  }
};

Cluster& Cluster::current() { return *current_cluster; }

Cluster::Cluster(Grid& grid, int64_t first_block) : grid_(grid), blocks_(grid.shared.size()) {
  for (int rank = 0; rank < std::ssize(blocks_); ++rank) {
    blocks_[rank].index = first_block + rank;
    create_block(blocks_[rank], rank);
  }
}

void Cluster::create_block(Block& block, int rank) {
  const int threads = grid_.launch.step.threads;
  const int lanes = grid_.target.wave;
  block.shared = grid_.shared[rank];
  poison(block.shared);
  block.gate.expected = threads;
  gate_.expected += threads;
  block.waves.resize(ceil_div(threads, lanes));
  for (Wave& wave : block.waves) wave.priority = grid_.random();
  block.threads.resize(threads);
  for (int index = 0; index < threads; ++index) {
    Thread& thread = block.threads[index];
    thread.self = {index,    block.index, grid_.launch.blocks, block.shared.data(),
                   &barrier, &shuffle_xor};
    thread.block = &block;
    thread.wave = &block.waves[index / lanes];
    thread.lane = index % lanes;
    thread.wave->operands.push_back(nullptr);
    const std::span<std::byte> own = stack(rank * threads + index);
    thread.context = context::make_fcontext(own.data() + own.size(), own.size(), &Fiber::start);
    make_ready(thread);
  }
}

void Cluster::run() {
  current_cluster = this;
  while (advance()) {
  }
  grid_.predecessor.finish();
  if (gate_.expected > 0) fault(describe_deadlock());
}

bool Cluster::advance() {
  if (!events_.empty() && (ready_.empty() || grid_.random() % kEarlyEventOdds == 0)) {
    fire_event();
  } else if (!ready_.empty()) {
    Thread& next = *ready_.top().second;
    ready_.pop();
    running_ = &next;
    next.context = context::jump_fcontext(next.context, nullptr).fctx;
    running_ = nullptr;
    if (!fault_.empty()) fault(fault_);
  } else if (!predecessor_waiters_.empty()) {
    grid_.predecessor.finish();
    predecessor_ended_ = true;
    wake(predecessor_waiters_);
  } else {
    return false;
  }
  return true;
}

void Cluster::fire_event() {
  std::swap(events_[grid_.random() % events_.size()], events_.back());
  const std::function<void()> event = std::move(events_.back());
  events_.pop_back();
  event();
}

void Cluster::run_thread() {
  Thread& self = thread();
  grid_.function(grid_.launch.arguments.data(), &self.self);
  require(self.copies.idle(), "it exits with a copy in flight");
  require(self.wave->multiplies.idle(), "it exits with a wgmma in flight");
  self.waiting_for = {};
  leave(self.block->gate);
  leave(gate_);
  if (self.block->exited()) {
    const std::vector<Wave>& waves = self.block->waves;
    for (size_t wave = 0; wave < waves.size(); ++wave) {
      require(waves[wave].multiply_history == waves[wave / 4 * 4].multiply_history,
              "the waves of warpgroup {} ran different wgmmas", wave / 4);
    }
  }
  suspend();
}

void Cluster::make_ready(Thread& thread) {
  const uint32_t draw = grid_.random();
  if (draw % kReorderOdds == 0) thread.wave->priority = grid_.random();
  ready_.emplace(uint64_t{thread.wave->priority} << 32 | draw, &thread);
}

void Cluster::suspend() { scheduler_ = context::jump_fcontext(scheduler_, nullptr).fctx; }

void Cluster::yield() {
  make_ready(thread());
  suspend();
}

void Cluster::wait(Waiters& waiters, std::string_view waiting_for) {
  thread().waiting_for = waiting_for;
  waiters.push_back(&thread());
  suspend();
}

void Cluster::wake(Waiters& waiters) {
  for (Thread* waiter : waiters) make_ready(*waiter);
  waiters.clear();
}

void Cluster::pass(Gate& gate, std::string_view name) {
  if (std::ssize(gate.waiters) + 1 < gate.expected) return wait(gate.waiters, name);
  wake(gate.waiters);
  yield();
}

void Cluster::leave(Gate& gate) {
  if (--gate.expected == std::ssize(gate.waiters)) wake(gate.waiters);
}

void Cluster::wait_for_predecessor() {
  if (grid_.target.overlaps_launches() && !predecessor_ended_) {
    wait(predecessor_waiters_, "the previous launch");
  }
  thread().waited_for_predecessor = true;
  grid_.waited_for_predecessor = true;
}

bool Cluster::join_wave(std::string_view instruction, void* operands) {
  Wave& wave = *thread().wave;
  require(wave.waiters.empty() || wave.instruction == instruction,
          "it reaches {} while others of its wave are at {}", instruction, wave.instruction);
  wave.instruction = instruction;
  wave.operands[thread().lane] = operands;
  if (wave.waiters.size() + 1 == wave.operands.size()) return true;
  wait(wave.waiters, instruction);
  return false;
}

void Cluster::fault(std::string_view what) {
  if (running_) {
    fault_ =
        fmt::format("thread {} of block {}: {}", running_->self.thread, running_->self.block, what);
    suspend();
  }
  grid_.predecessor.finish();
  fail(ErrorKind::Environment, "{} faulted in the emulator: {}", grid_.launch.step.unit.symbol,
       what);
}

std::string Cluster::describe_deadlock() const {
  std::string text = "deadlock";
  for (const Block& block : blocks_) {
    for (size_t first = 0, last = 0; first < block.threads.size(); first = last) {
      const std::string_view reason = block.threads[first].waiting_for;
      while (last < block.threads.size() && block.threads[last].waiting_for == reason) ++last;
      text += fmt::format("\n  block {}, threads {} to {}: {}", block.index, first, last - 1,
                          reason.empty() ? "exited" : reason);
    }
  }
  return text;
}

size_t shared_offset(const void* pointer, size_t bytes, size_t alignment) {
  const std::span<std::byte> shared = Cluster::current().thread().block->shared;
  const size_t offset =
      reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(shared.data());
  require(offset <= shared.size() && bytes <= shared.size() - offset,
          "{} bytes at {} are outside shared memory", bytes, static_cast<int64_t>(offset));
  require(offset % alignment == 0, "shared address {} is not aligned to {}", offset, alignment);
  return offset;
}

}  // namespace isobit::emulator
