#include "codegen/map/cost.h"

#include <algorithm>
#include <cmath>

#include "codegen/map/effort.h"

namespace isobit::codegen::map {
namespace {

// One SM of an H100, which stands for the processors of every GPU.
constexpr double kCyclesPerMicrosecond = 1750;
constexpr double kSchedulers = 4;  // Each issues one wave's instruction in a cycle.
constexpr double kMostThreads = 2048;
constexpr double kMostBlocks = 32;
constexpr double kRegisters = 65536;
constexpr double kCrowdedBytesPerCycle = 18;  // When all the SMs stream from memory.
constexpr double kLoneBytesPerCycle = 100;    // When few do.
constexpr double kBlockStartCycles = 135;
constexpr double kLaunchMicroseconds = 0.8;

// How our code comes out. These are fitted to timings of the shipped kernels.
constexpr double kInstructionsPerOperation = 0.56;  // Many are folded into another, or hoisted.
constexpr double kCyclesPerDependentOperation = 1.2;
constexpr double kBaseRegisters = 34;
constexpr double kHeldBytesPerRegister = 6.25;  // Not all loads are in flight at one time.
constexpr double kMostRegistersInThread = 128;  // Past this, loads wait for registers.
constexpr double kSkippedTurn = 0.25;    // A wave with no item still issues this share of a turn.
constexpr double kIdleBlocks = 1.0 / 3;  // A block's place is taken until its slowest wave ends.

constexpr double kHostOperationsPerMicrosecond = 6000;

double count(const Part& part, language::NodeId extent, const Setting& setting) {
  return static_cast<double>(part.nest.program().evaluate(extent, setting.dyn));
}

// Four things can hold back the busiest SM. The slowest counts most, and the others a little.
double gpu_time(const Effort& thread, double blocks, int threads, const Target& target) {
  const double own_blocks = std::ceil(blocks / target.processors);
  const double registers =
      kBaseRegisters + thread.kept_registers + thread.held_bytes / kHeldBytesPerRegister;
  const double room = std::min(kMostThreads, kRegisters / registers) / threads;
  const double resident = std::clamp(std::floor(room), 1.0, kMostBlocks);

  // Moving the bytes.
  const double block_bytes = thread.bytes * threads;
  const double memory = block_bytes * std::max(blocks / target.processors / kCrowdedBytesPerCycle,
                                               own_blocks / kLoneBytesPerCycle);
  // Issuing the instructions.
  const double waves_per_scheduler = std::ceil(own_blocks * threads / target.wave / kSchedulers);
  const double issue = waves_per_scheduler * thread.operations * kInstructionsPerOperation;
  // A thread's way from start to end, for each set of blocks that are resident together.
  const double sets = std::max(own_blocks / resident * (1 + kIdleBlocks / resident), 1.0);
  const double latency =
      sets * (thread.waiting_cycles + thread.operations * kCyclesPerDependentOperation);
  // Starting the blocks.
  const double starts = own_blocks * kBlockStartCycles;

  const double cycles = std::hypot(std::hypot(memory, issue), std::hypot(latency, starts));
  const bool lacks_registers = registers > std::min(kRegisters / threads, kMostRegistersInThread);
  return (lacks_registers ? 2 : 1) * cycles / kCyclesPerMicrosecond;
}

double host_time(double operations, double blocks, const Target& target) {
  const double cores = std::clamp<double>(blocks, 1, target.processors);
  return operations / (kHostOperationsPerMicrosecond * cores);
}

// Adds one store to what a thread of a slice does. The slice's threads take its items in turns.
void add_in_slice(Effort& slice, const Part& part, const Effort& item, const Setting& setting) {
  const Tiling& tiling = part.tiling;
  const int wave = setting.target.wave;
  const double items = count(part, tiling.items, setting);
  const double turns = count(part, tiling.blocks, setting);
  // A wave with no item skips the turn, unless a reduction needs it at a barrier.
  const double busy_threads = std::max<double>(items * tiling.group, wave);
  const double worked =
      tiling.group <= wave ? std::min(busy_threads / setting.knobs.group, turns) : turns;
  const double skipped = turns - worked;
  slice.operations += (worked + kSkippedTurn * skipped) * item.operations;
  slice.bytes += items / tiling.batch * item.bytes;
  slice.held_bytes = std::max(slice.held_bytes, item.held_bytes);
  slice.kept_registers = std::max(slice.kept_registers, item.kept_registers);
  slice.waiting_cycles +=
      turns * item.waiting_cycles + skipped * item.operations * kCyclesPerDependentOperation;
}

}  // namespace

double estimate_time(std::span<const Part> parts, const Setting& setting) {
  const Target& target = setting.target;
  double time = kLaunchMicroseconds;
  for (const Part& part : parts) {
    const Effort item = count_effort(part, setting, nullptr);
    const double blocks = count(part, part.tiling.blocks, setting);
    const double items = count(part, part.tiling.items, setting);
    time += target.is_gpu() ? gpu_time(item, blocks, setting.knobs.threads, target)
                            : host_time(items * item.operations, blocks, target);
  }
  return time;
}

double estimate_fused_time(std::span<const Part> parts, const Fusion& fusion,
                           const Slicing& slicing, const Setting& setting) {
  const Target& target = setting.target;
  Effort slice{.waiting_cycles = kBarrierCycles * static_cast<double>(fusion.after_barrier.size())};
  for (const Part& part : parts) {
    const Effort item = count_effort(part, setting, &fusion);
    if (target.is_gpu()) {
      add_in_slice(slice, part, item, setting);
    } else {
      slice.add_work(item, count(part, part.tiling.items, setting));
    }
  }
  const double blocks = count(parts.front(), slicing.blocks, setting);
  const double slices = count(parts.front(), slicing.slices, setting);
  return kLaunchMicroseconds + (target.is_gpu()
                                    ? gpu_time(slice, blocks, setting.knobs.threads, target)
                                    : host_time(slices * slice.operations, blocks, target));
}

}  // namespace isobit::codegen::map
