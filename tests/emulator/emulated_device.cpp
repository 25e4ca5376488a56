#include "tests/emulator/emulated_device.h"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "codegen/toolchains/host_module.h"
#include "support/error.h"
#include "tests/emulator/cluster.h"
#include "tests/emulator/copies.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/template_compiler.h"

namespace isobit::emulator {
namespace {

constexpr int kStaticSharedBytes = 48 << 10;
// A larger allocation is a sparse one for huge strides, so it is neither poisoned nor watched.
constexpr size_t kDenseBytes = 16 << 20;
// How many of a launch's clusters begin before its predecessor has ended.
constexpr int kEarlyClusters = 16;

struct LoadedFunction : runtime::Function {
  std::unique_ptr<codegen::HostModule> module;  // Null for a template.
  codegen::EmulatedFunction entry = nullptr;
};

void check_launch(const runtime::Launch& launch, const Target& target) {
  const codegen::Step& step = launch.step;
  const bool clusters = target.vendor == Vendor::Nvidia && target.version >= 90;
  if (launch.blocks < 1 || launch.blocks > INT32_MAX || step.threads < 1 || step.threads > 1024 ||
      step.shared_bytes > target.shared_bytes || step.cluster > (clusters ? 8 : 1) ||
      launch.blocks % step.cluster != 0) {
    fail(ErrorKind::Environment,
         "{} can't launch {} blocks in clusters of {}, with {} threads and {} shared bytes",
         target.name, launch.blocks, step.cluster, step.threads, step.shared_bytes);
  }
  for (size_t i = 0; i < step.arguments.size(); ++i) {
    if (step.arguments[i].kind != codegen::Argument::TensorMap) continue;
    check_tensor_map(*reinterpret_cast<const codegen::ResolvedTensorMap*>(launch.arguments[i]));
  }
}

class EmulatedDevice : public runtime::Device {
 public:
  EmulatedDevice(const Target& target, uint64_t seed, MatrixUnit unit)
      : Device({.name = fmt::format("emulated {}", target.name),
                .target = target,
                .driver = "emulator",
                .memory_bytes = int64_t{1} << 32,
                .l2_bytes = 1 << 16}),
        unit_(unit),
        random_(seed) {}

  void* allocate(size_t bytes) override {
    GuardedMemory memory(bytes, 256);
    if (bytes <= kDenseBytes) poison(memory.bytes());
    void* start = memory.bytes().data();
    const std::lock_guard lock(mutex_);
    allocations_.emplace(start, std::move(memory));
    return start;
  }

  void release(void* memory) noexcept override {
    const std::lock_guard lock(mutex_);
    predecessor_ = {};
    allocations_.erase(memory);
  }

  std::unique_ptr<runtime::Function> load(const codegen::Code& code,
                                          const codegen::Step& step) override {
    auto function = std::make_unique<LoadedFunction>();
    if (code.format == codegen::Code::EmulatedSource) {
      function->entry = compile_template(code.bytes, step.unit.symbol, target());
    } else {
      ISOBIT_ASSERT(code.format == codegen::Code::HostObject);
      function->module = std::make_unique<codegen::HostModule>(code.bytes, step.unit.symbol);
      function->entry = reinterpret_cast<codegen::EmulatedFunction>(function->module->function());
    }
    return function;
  }

  void launch(const runtime::Launch& launch, runtime::Stream /*stream*/) override {
    check_launch(launch, target());
    const std::lock_guard lock(mutex_);
    std::vector<std::span<std::byte>> watched;
    for (const auto& [start, memory] : allocations_) {
      if (target().overlaps_launches() && memory.bytes().size() <= kDenseBytes) {
        watched.push_back(memory.bytes());
      }
    }
    Predecessor latest(watched, [&] { run_grid(launch); });
    if (launch.step.releases_first) latest.include(predecessor_);
    predecessor_ = std::move(latest);
  }

 private:
  void run_grid(const runtime::Launch& launch) {
    const auto& function = static_cast<const LoadedFunction&>(launch.function);
    const codegen::Step& step = launch.step;
    // The MLIR route has static shared memory, and its wait for the predecessor is not emulated.
    const bool is_template = !function.module;
    std::vector<GuardedMemory> memories;
    std::vector<std::span<std::byte>> shared;
    for (int rank = 0; rank < step.cluster; ++rank) {
      const int bytes = std::max(step.shared_bytes, is_template ? 0 : kStaticSharedBytes);
      shared.push_back(memories.emplace_back(bytes, 1024).bytes().first(bytes));
    }

    std::vector<int64_t> order(launch.blocks / step.cluster);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    Grid grid{target(), unit_, launch, function.entry, shared, predecessor_, random_};
    for (size_t i = 0; i < order.size(); ++i) {
      if (is_template && i < kEarlyClusters) predecessor_.rewind();
      Cluster(grid, order[i] * step.cluster).run();
    }
    if (is_template && target().overlaps_launches() && !grid.waited_for_predecessor) {
      fail(ErrorKind::Environment, "{} can end before the previous launch, as no thread waits",
           step.unit.symbol);
    }
  }

  MatrixUnit unit_;
  std::mutex mutex_;
  std::mt19937 random_;
  std::map<void*, GuardedMemory> allocations_;
  Predecessor predecessor_;
};

}  // namespace
}  // namespace isobit::emulator

std::unique_ptr<isobit::runtime::Device> isobit::testing::emulated_device(
    std::string_view target, int processors, uint64_t seed, std::optional<MatrixUnit> rounds_as) {
  Target emulated = find_target(target);
  ISOBIT_ASSERT(emulated.is_gpu());
  emulated.processors = processors;
  emulated.emulated = true;
  return std::make_unique<emulator::EmulatedDevice>(emulated, seed,
                                                    rounds_as.value_or(emulated.unit));
}
